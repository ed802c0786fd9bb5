"""Finds what would keep a task off the GPU or out of a kernel, on a machine with no GPU."""

import inspect
import random
import re
import sys
import traceback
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
from noeira_cli.envs.multi_agent import MultiAgentEnv
from noeira_cli.errors import UsageError, first_line
from noeira_cli.randomness import stream

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(np.__file__).parent), "<")
_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__int__", "__float__", "__index__", "__format__", "__repr__"}
_READS |= {"equal", "allclose", "__contains__"}
_SHAPES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_FACTORIES = {"tensor", "as_tensor", "zeros", "ones", "full", "empty", "arange", "linspace", "eye"}
_FACTORIES |= {"rand", "randn", "randint", "randperm", "normal"}
_PASS_DEVICE = "Pass device=BUFFER.device, or use a *_like function."
_MAKE_ONCE = "Make the tensor once, in __init__, and register it as a buffer."
_STEPS = 12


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
    """Play a few steps, watching every torch call. It disturbs the env, so pass a spare one."""
    watcher, task = _Watcher(), env.task
    some = torch.arange(env.num_envs) % 2 == 0
    with stream(0, "audit"), torch.no_grad():
        host_random = _host_random()
        try:
            with watcher:
                task.reset(torch.ones_like(some))
            before, changed = _attributes(env), set()
            for index in range(_STEPS):
                action = env.for_task(env.random_action())
                with watcher:
                    outcome, obs = task.step(action), task.observe()
                    changed |= {name for name, value in _attributes(env).items() if before.get(name) != value}
                    task.reset(some if index % 4 == 3 else torch.zeros_like(some))
                if misfit := _misfit(env, outcome, obs):
                    return [misfit, *watcher.findings.values()]
        except Exception as error:  # a user's task may fail in any way
            where = _innermost(reversed(traceback.extract_tb(error.__traceback__))) or type(task).__name__
            fix = (
                "Define reset, observe and step."
                if isinstance(error, NotImplementedError) and not str(error)
                else "Fix this first."
            )
            problem = str(error) if isinstance(error, UsageError) else f"it raised {first_line(error)}"
            return [Finding(where, problem.rstrip("."), fix, fatal=True), *watcher.findings.values()]
    findings = [*watcher.findings.values(), *_loose_state(env, changed)]
    if host_random != _host_random():
        problem = "it draws random numbers from numpy or `random`, which a kernel would freeze and no seed controls"
        findings.append(Finding(line_with(env, r"\brandom\.\w+\("), problem, "Use torch.rand_like and its kin."))
    return findings


def untraceable(env: Env, trace: Callable[..., Any]) -> list[Finding]:
    """The last word: whether `trace` can record a step on fake tensors."""

    def step() -> None:
        env.advance(env.random_action())

    try:
        trace(env, step)
    except Exception as error:
        where = _innermost(reversed(traceback.extract_tb(error.__traceback__))) or type(env.task).__name__
        return [Finding(where, f"it cannot be traced ({first_line(error)})", "Use buffers and fixed shapes only.")]
    return []


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.findings: dict[tuple[str, str], Finding] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fault := _judge(getattr(func, "__name__", ""), args, kwargs):
            frames = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe(1)), lookup_lines=False)
            if where := _innermost(frames):
                self.findings.setdefault(
                    (where, fault[0]), Finding(where, *fault, gpu_only=fault[1] in (_PASS_DEVICE, _MAKE_ONCE))
                )
        return func(*args, **kwargs)


def _judge(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str] | None:
    """What is wrong with one torch call, and the fix."""
    if name in ("__bool__", "is_nonzero"):
        return "a branch on a tensor", "Compute both sides and choose with torch.where(condition, a, b)."
    if name in _READS:
        return f"a host read ({name.strip('_')})", "Keep the value as a tensor, and compute with torch functions."
    dynamic = name in _SHAPES or (name == "where" and len(args) + len(kwargs) == 1)
    dynamic |= name == "repeat_interleave" and isinstance(args[-1], Tensor) and "output_size" not in kwargs
    if name in ("__getitem__", "__setitem__"):
        indices = [part for part in (args[1] if isinstance(args[1], tuple) else args[1:2]) if isinstance(part, Tensor)]
        fills = name == "__setitem__" and len(indices) == 1 and not isinstance(args[2], Tensor)
        dynamic = any(index.dtype == torch.bool for index in indices) and not fills
        if any(index.dim() == 0 for index in indices):
            return "a host read (a 0-d tensor as an index)", "Use index_select or gather."
        if not dynamic and any(
            isinstance(part, list) for part in (args[1] if isinstance(args[1], tuple) else args[1:2])
        ):
            return "a copy from the host (a list as an index)", _MAKE_ONCE
        name = "indexing with a mask"
    if dynamic:
        return f"a data-dependent shape ({name})", "Work on every row, and choose with torch.where(mask, new, old)."
    if name in _FACTORIES and not any(isinstance(argument, Tensor) for argument in args):
        device = kwargs.get("device")
        if device is None or isinstance(device, str):
            return (
                f"a tensor made without a device (torch.{name})",
                _PASS_DEVICE,
            )
    if name in ("tensor", "as_tensor", "new_tensor") and args and not isinstance(args[-1], Tensor):
        return f"a copy from the host ({name})", _MAKE_ONCE
    return None


def _innermost(frames: Iterable[traceback.FrameSummary]) -> str | None:
    """The task's own line behind a call. None if the call is noeira's, such as the physics'."""
    for frame in frames:
        if not frame.filename.startswith(_LIBRARIES):
            ours = Path(frame.filename).is_relative_to(_PACKAGE) and Path(frame.filename).parent.name != "tasks"
            return None if ours else f"{frame.filename}:{frame.lineno}"
    return None


def _misfit(env: Env, outcome: Any, obs: Any) -> Finding | None:
    """The first way in which what a task returned breaks the interface."""
    count = env.num_envs
    problem, method = _wrong_observation(env.declared_space, obs, count, "the observation"), "observe"
    if not problem:
        method = "step"
        if not isinstance(outcome, tuple) or len(outcome) != 2:
            problem = "step must return (reward, terminated)"
        else:
            problem = _wrong_tensor(outcome[0], env.reward_shape, "the reward") or _wrong_tensor(
                outcome[1], (count,), "terminated"
            )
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


def _plain_attributes(env: Env) -> Iterable[tuple[str, Any]]:
    own = vars(torch.nn.Module())
    for module in env.task.modules():
        yield from ((name, value) for name, value in vars(module).items() if name not in own)


def _attributes(env: Env) -> dict[str, str]:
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
        if isinstance(value, list | tuple | set | dict):
            return str([fingerprint(item) for item in (value.values() if isinstance(value, dict) else value)])
        return repr(value) if isinstance(value, int | float | str | np.generic) else ""

    return {name: fingerprint(value) for name, value in (*_plain_attributes(env), *env.task.named_buffers())}


def _loose_state(env: Env, changed: set[str]) -> Iterable[Finding]:
    saves_itself = type(env.task).get_extra_state is not torch.nn.Module.get_extra_state
    for name, value in _plain_attributes(env):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, Tensor) for item in items):
            problem = f"self.{name} is a tensor but not a buffer, so it is neither moved to the GPU nor saved"
        elif name in changed and not (env.task.external and saves_itself):
            problem = f"self.{name} is Python state that changes, which a kernel would freeze and a checkpoint miss"
        else:
            continue
        where = line_with(env, rf"self\.{name}\b[^=(]*=(?!=)")
        yield Finding(where, problem, f'Create it with self.register_buffer("{name}", ...).', unsaved=name in changed)
    saved = env.task.state_dict()
    for name, _ in env.task.named_buffers():
        if name in changed and name not in saved:
            problem = f"the buffer {name} changes but is not persistent, so a checkpoint would miss it"
            yield Finding(line_with(env, rf"register_buffer\(.{name}"), problem, "Drop persistent=False.", unsaved=True)


def _host_random() -> str:
    state: Any = np.random.get_state()
    return repr((random.getstate(), state[1].tobytes(), state[2:]))


def line_with(env: Env, pattern: str) -> str:
    """The first line of the task's source that matches, or else the class's name."""
    for cls in type(env.task).__mro__:
        try:
            lines, first = inspect.getsourcelines(cls)
        except (OSError, TypeError):
            continue
        for offset, line in enumerate(lines):
            if re.search(pattern, line):
                return f"{inspect.getsourcefile(cls)}:{first + offset}"
    return type(env.task).__name__
