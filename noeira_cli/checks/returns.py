"""Checks that what a task returns fits its spaces."""

from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from noeira_cli.checks.finding import Finding, line_with
from noeira_cli.envs.env import Env
from noeira_cli.envs.multi_agent import MultiAgentEnv


def wrong_return(env: Env, outcome: Any, obs: Any) -> Finding | None:
    """Return the first way in which a task's step result or observation breaks the interface, or None."""
    count = env.num_envs
    problem, method = _wrong_observation(env.declared_space, obs, count, "the observation"), "observe"
    for group in () if problem else env.observation_groups:
        if obs[group.name].is_floating_point() and not group.dtype.is_floating_point:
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
