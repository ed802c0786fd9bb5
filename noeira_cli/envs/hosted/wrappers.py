"""Looks beneath an environment's wrappers, for its own reward, the bounds of its actions and its time limit."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, wrappers


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """Yield each wrapper from the outermost in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


def effective_action_space(env: gymnasium.Env) -> Space:
    """The action space. `ClipAction` declares an unbounded one, but acts only within the bounds beneath it."""
    for layer in layers(env):
        if layer.action_space != env.action_space:
            break
        if isinstance(layer, wrappers.ClipAction):
            return effective_action_space(layer.env)
    return env.action_space


def shortest_time_limit(env: gymnasium.Env) -> int | None:
    """The lowest limit of any `TimeLimit` among its wrappers."""
    return min((one._max_episode_steps for one in layers(env) if isinstance(one, wrappers.TimeLimit)), default=None)


def reward_wrappers(env: gymnasium.Env) -> list[str]:
    """Name the wrappers whose class says that they change the reward."""
    kinds = gymnasium.RewardWrapper | wrappers.NormalizeReward
    return [type(layer).__name__ for layer in layers(env) if isinstance(layer, kinds)]


class RewardTap:
    """Takes the place of the innermost environment's `step`, and adds up what that pays until `take` is called.

    It is no wrapper, because wrappers reach for their `env`'s attributes, and no closure, so that a copy of the
    environment steps itself.
    """

    def __init__(self, base: Any) -> None:
        self._base, self._step, self._depth = base, base.step, 0
        self._paid: dict[Any, float] = defaultdict(float)
        base.step = self

    def __call__(self, action: Any, *arguments: Any, **named: Any) -> Any:
        self._depth += 1
        try:
            result = self._step(action, *arguments, **named)
        finally:
            self._depth -= 1
        if not self._depth:  # a step that calls itself, as for an opponent's move, returns the whole reward
            for agent, reward in self._rewards(action, result).items():
                self._paid[agent] += _number(reward)
        return result

    def _rewards(self, action: Any, result: Any) -> dict[Any, Any]:
        if hasattr(self._base, "agent_iter"):  # PettingZoo's turns, where an action of None only removes an agent
            return {} if action is None else self._base.rewards
        reward = result[1] if isinstance(result, tuple | list) and len(result) > 1 else None
        return {None: reward} if isinstance(self._base, gymnasium.Env) else reward or {}

    def take(self) -> dict[Any, float]:
        """Return each agent's sum, and start again. A Gymnasium environment's one agent is None."""
        paid, self._paid = self._paid, defaultdict(float)
        return paid


def own_or_wrapped(own: float, wrapped: float) -> float:
    """The environment's own reward, unless it took a wrapper to make a number of it."""
    return wrapped if np.isnan(own) else own


def _number(reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, int | float) else np.asarray(reward).item())
    except (TypeError, ValueError, RuntimeError):  # such as a vector of objectives
        return np.nan
