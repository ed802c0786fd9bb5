"""Finds task state that a traced kernel would treat as constant, or that a checkpoint would miss."""

import random
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noeira_cli.checks.finding import Finding, line_with
from noeira_cli.envs.env import Env
from noeira_cli.envs.metrics import StepValues
from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.task import Task
from noeira_cli.spaces.batches import as_vector, assign
from noeira_cli.system.randomness import stream

_STEPS_TO_FILL_A_HISTORY = 5


def _plain_attributes(env: Env) -> Iterable[tuple[str, Any]]:
    own = vars(torch.nn.Module())
    for module in env.task.modules():
        yield from ((name, value) for name, value in vars(module).items() if name not in own)


def fingerprints(env: Env) -> dict[str, str]:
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


def loose_state(env: Env, changed: set[str]) -> Iterable[Finding]:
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


def changed_by_observing(env: Env) -> Finding | None:
    """Step a little, and find state that observing again changes for good, as it would whenever an episode ends."""
    ended = torch.arange(env.num_envs) % 2 == 1

    def others_observations() -> Tensor:
        with stream(0, "observe"):  # an observation may be noisy
            return as_vector(env.observe_only(ended), env.observation_groups)[~ended]

    for _ in range(_STEPS_TO_FILL_A_HISTORY):
        env.task.step(env.for_task(env.random_action()))
        with stream(0, "observe"):
            assign(env.obs, env.observe())
    before, host_random, second = fingerprints(env), host_random_state(), others_observations()
    changed = [name for name, value in fingerprints(env).items() if before.get(name) != value]
    generators = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
    draws = any(name in changed and isinstance(value, generators) for name, value in _plain_attributes(env))
    if not changed or draws or host_random != host_random_state():  # a generator is a fault of its own
        return None
    if torch.allclose(second, others_observations(), 0, 0, equal_nan=True):
        return None
    by_row = {name for name, buffer in env.task.named_buffers() if buffer.shape[:1] == ended.shape}
    name = min(changed, key=by_row.__contains__)
    problem = f"observe() changes self.{name}, and it is called again in a step in which any environment ends"
    fix = "Change it in step() and reset(), or make it a buffer with the environments on axis 0."
    return Finding(line_with(env, r"def observe\("), problem, fix, fatal=True)


def host_random_state() -> str:
    """Return the state of NumPy's and Python's global generators, as text to compare."""
    state: Any = np.random.get_state()
    return repr((random.getstate(), state[1].tobytes(), state[2:]))
