"""Finds what would keep a task off the GPU or out of a kernel, on a machine with no GPU.

It looks at the torch calls that the task makes, at what it returns, and at state that a traced kernel would treat as
constant or that a checkpoint would miss.
"""

import inspect
import random
import re
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.overrides import TorchFunctionMode

from noeira_cli.envs.env import Env
from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.multi_agent import MultiAgentEnv
from noeira_cli.envs.task import StepValues, Task
from noeira_cli.errors import UsageError, first_line
from noeira_cli.spaces.batches import as_vector, assign
from noeira_cli.system.randomness import stream

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(np.__file__).parent), "<")
_STEPS = 12
_STEPS_TO_FILL_A_HISTORY = 5
_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__int__", "__float__", "__index__", "__format__", "__repr__"}
_READS |= {"equal", "allclose", "__contains__"}
_SHAPES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_FACTORIES = {"tensor", "as_tensor", "zeros", "ones", "full", "empty", "arange", "linspace", "eye"}
_FACTORIES |= {"rand", "randn", "randint", "randperm", "normal"}
_PASS_DEVICE = "Pass device=BUFFER.device, or use a *_like function."
_MAKE_ONCE = "Make the tensor once, in __init__, and register it as a buffer."
_FILL = "Use masked_fill_, index_fill_ or fill_."
_SCALE_NOISE = "Write mean + std * torch.randn_like(mean)."
_HARMLESS_ON_A_CPU = (_PASS_DEVICE, _MAKE_ONCE, _FILL, _SCALE_NOISE)


@dataclass(frozen=True)
class Finding:
    """One fault, where it is, and what to do."""

    where: str
    problem: str
    fix: str
    fatal: bool = False
    """The task cannot train at all."""
    gpu_only: bool = False
    """It does no harm on a CPU."""
    unsaved: bool = False
    """It is state that a checkpoint would miss."""

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}. {self.fix}"


def audit(env: Env) -> list[Finding]:
    """Run a few steps, inspecting every torch call, and return the faults. It changes the env, so pass a copy."""
    watcher, task = Watcher(), env.task
    some = torch.arange(env.num_envs) % 2 == 0
    with stream(0, "audit"), torch.no_grad():
        host_random = _host_random_state()
        try:
            with watcher:
                task.reset(torch.ones_like(some))
            before, changed = _fingerprints(env), set()
            for index in range(_STEPS):
                if env.masked:  # a mask may be part of the observation
                    assign(env.obs, env.observe())
                action = env.for_task(env.random_action())
                with watcher:
                    outcome, obs = task.step(action), task.observe()
                    env.action_masks()
                    env.metric_sums.read(task)
                    changed |= {name for name, value in _fingerprints(env).items() if before.get(name) != value}
                    task.reset(some if index % 4 == 3 else torch.zeros_like(some))
                if misfit := _wrong_return(env, outcome, obs):
                    return [misfit, *watcher.findings.values()]
            if repeated := _changed_by_observing(env):
                return [repeated, *watcher.findings.values()]
            env.adopt(task.state_dict())
        except Exception as error:  # a user's task may fail in any way
            where = _innermost(reversed(traceback.extract_tb(error.__traceback__))) or type(task).__name__
            undefined = isinstance(error, NotImplementedError) and not str(error)
            fix = "Define reset, observe and step." if undefined else "Fix this first."
            problem = str(error) if isinstance(error, UsageError) else f"it raised {first_line(error)}"
            return [Finding(where, problem.rstrip("."), fix, fatal=True), *watcher.findings.values()]
    findings = [*watcher.findings.values(), *_loose_state(env, changed)]
    if host_random != _host_random_state():
        problem = "it draws random numbers from numpy or `random`, which a kernel would freeze and no seed controls"
        findings.append(Finding(line_with(env, r"\brandom\.\w+\("), problem, "Use torch.rand_like and its kin."))
    return findings


def untraceable(env: Env, trace: Callable[..., Any]) -> list[Finding]:
    """Trace one step on fake tensors, as the final check. Returns a finding if that fails."""

    def step() -> None:
        env.advance(env.random_action())

    try:
        trace(env, step)
    except Exception as error:
        where = _innermost(reversed(traceback.extract_tb(error.__traceback__))) or type(env.task).__name__
        return [Finding(where, f"it cannot be traced ({first_line(error)})", "Use buffers and fixed shapes only.")]
    return []


class Watcher(TorchFunctionMode):
    """Inspects each torch call made inside it, and records a finding for each that is at fault."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: dict[tuple[str, str], Finding] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fault := _find_fault(getattr(func, "__name__", ""), args, kwargs):
            frames = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe(1)), lookup_lines=False)
            if where := _innermost(frames):
                problem, fix = fault
                finding = Finding(where, problem, fix, gpu_only=fix in _HARMLESS_ON_A_CPU)
                self.findings.setdefault((where, problem), finding)
        return func(*args, **kwargs)


def _find_fault(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str] | None:
    """Return the problem with one torch call and its fix, or None if there is none."""
    if name in ("__bool__", "is_nonzero"):
        return "a branch on a tensor", "Compute both sides and choose with torch.where(condition, a, b)."
    if name in _READS:
        return f"a host read ({name.strip('_')})", "Keep the value as a tensor, and compute with torch functions."
    dynamic = name in _SHAPES or (name == "where" and len(args) + len(kwargs) == 1)
    dynamic |= name == "repeat_interleave" and isinstance(args[-1], Tensor) and "output_size" not in kwargs
    if name in ("__getitem__", "__setitem__"):
        parts = args[1] if isinstance(args[1], tuple) else args[1:2]
        indices = [part for part in parts if isinstance(part, Tensor)]
        assigns_number = name == "__setitem__" and not isinstance(args[2], Tensor)
        fills = assigns_number and len(indices) == 1 and indices[0].dtype == torch.bool
        dynamic = any(index.dtype == torch.bool for index in indices) and not fills
        if any(index.dim() == 0 for index in indices):
            return "a host read (a 0-d tensor as an index)", "Use index_select or gather."
        if not dynamic and any(isinstance(part, list) for part in parts):
            return "a copy from the host (a list as an index)", _MAKE_ONCE
        one_element = sum(isinstance(part, int) for part in parts) == args[0].dim()
        if assigns_number and not (dynamic or fills) and (indices or one_element):
            return "a copy from the host (a number assigned through an index)", _FILL
        name = "indexing with a mask"
    if dynamic:
        return f"a data-dependent shape ({name})", "Work on every row, and choose with torch.where(mask, new, old)."
    if name == "normal" and isinstance(kwargs.get("std", args[1] if len(args) > 1 else None), Tensor):
        return "a host read (torch.normal checks its std)", _SCALE_NOISE
    if name in _FACTORIES and not any(isinstance(argument, Tensor) for argument in args):
        device = kwargs.get("device")
        if device is None or isinstance(device, str):
            return f"a tensor made without a device (torch.{name})", _PASS_DEVICE
    if name in ("tensor", "as_tensor", "new_tensor") and args and not isinstance(args[-1], Tensor):
        return f"a copy from the host ({name})", _MAKE_ONCE
    return None


def _wrong_return(env: Env, outcome: Any, obs: Any) -> Finding | None:
    """Return the first way in which a task's step result or observation breaks the interface, or None."""
    count = env.num_envs
    problem, method = _wrong_observation(env.declared_space, obs, count, "the observation"), "observe"
    for group in () if problem else env.observation_groups:
        if obs[group.name].is_floating_point() and group.dtype != "float32":
            problem = f"the observation[{group.name!r}] has dtype {obs[group.name].dtype}, not {group.dtype}"
    if not problem:
        method = "step"
        if not isinstance(outcome, tuple) or len(outcome) != 2:
            problem = "step must return (reward, terminated)"
        else:
            problem = _wrong_tensor(outcome[0], env.reward_shape, "the reward")
            problem = problem or _wrong_tensor(outcome[1], (count,), "terminated")
            if not problem and outcome[1].dtype != torch.bool:
                problem = f"terminated has dtype {outcome[1].dtype}, not torch.bool"
    if not problem and isinstance(env, MultiAgentEnv) and (active := env.task.active()) is not None:
        problem, method = _wrong_tensor(active, env.reward_shape, "what active returns"), "active"
    fix = "Return tensors with num_envs on axis 0, as the spaces declare."
    return Finding(line_with(env, rf"def {method}\("), problem, fix, fatal=True) if problem else None


def _wrong_observation(space: Space, obs: Any, count: int, name: str) -> str | None:
    if not isinstance(space, spaces.Dict):
        return _wrong_tensor(obs, (count, *(space.shape or ())), name)
    if not isinstance(obs, dict) or obs.keys() != space.keys():
        return f"{name} must be a dict with the keys {list(space.keys())}"
    problems = (_wrong_observation(part, obs[key], count, f"{name}[{key!r}]") for key, part in space.items())
    return next(filter(None, problems), None)


def _wrong_tensor(value: Any, shape: tuple[int, ...], name: str) -> str | None:
    if not isinstance(value, Tensor):
        return f"{name} is a {type(value).__name__}, not a tensor"
    return f"{name} has shape {list(value.shape)}, not {list(shape)}" if value.shape != shape else None


def _loose_state(env: Env, changed: set[str]) -> Iterable[Finding]:
    """Yield a finding for each piece of state outside a saved buffer. `changed` names what stepping changed."""
    task, inherited = env.task, (Task.get_extra_state, MujocoTask.get_extra_state)
    saves_itself = task.external and type(task).get_extra_state not in inherited
    for name, value in _plain_attributes(env):
        items = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | deque) else [value]
        )
        gpu_only = False
        if any(isinstance(item, Tensor) for item in items):
            problem = f"self.{name} is a tensor but not a buffer, so it is neither moved to the GPU nor saved"
        elif name in changed and not saves_itself:
            problem = f"self.{name} is Python state that changes, which a kernel would freeze and a checkpoint miss"
        elif name in changed and env.simulator.backend:
            problem, gpu_only = f"self.{name} is Python state that changes, which a CUDA graph would freeze", True
        else:
            continue
        where = line_with(env, rf"self\.{name}\b[^=(]*=(?!=)")
        fix = f'Create it with self.register_buffer("{name}", ...).'
        yield Finding(where, problem, fix, gpu_only=gpu_only, unsaved=name in changed and not gpu_only)
    saved = task.state_dict()
    for name, _ in task.named_buffers():
        owner = task.get_submodule(name.rpartition(".")[0])
        if name in changed and name not in saved and not isinstance(owner, StepValues):
            problem = f"the buffer {name} changes but is not persistent, so a checkpoint would miss it"
            yield Finding(line_with(env, rf"register_buffer\(.{name}"), problem, "Drop persistent=False.", unsaved=True)


def _changed_by_observing(env: Env) -> Finding | None:
    """Step a little, and find state that observing again changes for good, as it would whenever an episode ends."""
    ended = torch.arange(env.num_envs) % 2 == 1

    def others_observations() -> Tensor:
        with stream(0, "observe"):  # an observation may be noisy
            return as_vector(env.observe_only(ended), env.observation_groups)[~ended]

    for _ in range(_STEPS_TO_FILL_A_HISTORY):
        env.task.step(env.for_task(env.random_action()))
        with stream(0, "observe"):
            assign(env.obs, env.observe())
    before, host_random, second = _fingerprints(env), _host_random_state(), others_observations()
    changed = [name for name, value in _fingerprints(env).items() if before.get(name) != value]
    generators = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
    draws = any(name in changed and isinstance(value, generators) for name, value in _plain_attributes(env))
    if not changed or draws or host_random != _host_random_state():  # a generator is a fault of its own
        return None
    if torch.allclose(second, others_observations(), 0, 0, equal_nan=True):
        return None
    by_row = {name for name, buffer in env.task.named_buffers() if buffer.shape[:1] == ended.shape}
    name = min(changed, key=by_row.__contains__)
    problem = f"observe() changes self.{name}, and it is called again in a step in which any environment ends"
    fix = "Change it in step() and reset(), or make it a buffer with the environments on axis 0."
    return Finding(line_with(env, r"def observe\("), problem, fix, fatal=True)


def _fingerprints(env: Env) -> dict[str, str]:
    """A fingerprint of each attribute that holds data."""

    def fingerprint(value: Any) -> str:
        if isinstance(value, np.random.Generator):
            return repr(value.bit_generator.state)
        if isinstance(value, random.Random | np.random.RandomState):
            return repr(value.__getstate__())
        if isinstance(value, torch.Generator | Tensor):
            tensor = value.get_state() if isinstance(value, torch.Generator) else value
            return str(hash(tensor.detach().double().numpy().tobytes()))
        if isinstance(value, np.ndarray):
            return str(hash(value.tobytes()))
        if isinstance(value, list | tuple | set | deque | dict):
            return str([fingerprint(item) for item in (value.values() if isinstance(value, dict) else value)])
        return repr(value) if isinstance(value, int | float | str | np.generic) else ""

    return {name: fingerprint(value) for name, value in (*_plain_attributes(env), *env.task.named_buffers())}


def _plain_attributes(env: Env) -> Iterable[tuple[str, Any]]:
    own = vars(torch.nn.Module())
    for module in env.task.modules():
        yield from ((name, value) for name, value in vars(module).items() if name not in own)


def _host_random_state() -> str:
    """Return the state of NumPy's and Python's global generators, as text to compare."""
    state: Any = np.random.get_state()
    return repr((random.getstate(), state[1].tobytes(), state[2:]))


def _innermost(frames: Iterable[traceback.FrameSummary]) -> str | None:
    """Return the file and line of the task's code that made a call, or None if noeira made it, as for the physics."""
    for frame in frames:
        if not frame.filename.startswith(_LIBRARIES):
            ours = Path(frame.filename).is_relative_to(_PACKAGE) and Path(frame.filename).parent.name != "tasks"
            return None if ours else f"{frame.filename}:{frame.lineno}"
    return None


def line_with(env: Env, pattern: str) -> str:
    """Return the file and line where the task's source first matches `pattern`, or else the class's name."""
    for cls in type(env.task).__mro__:
        try:
            lines, first = inspect.getsourcelines(cls)
        except (OSError, TypeError):
            continue
        for offset, line in enumerate(lines):
            if re.search(pattern, line):
                return f"{inspect.getsourcefile(cls)}:{first + offset}"
    return type(env.task).__name__
