"""One environment, and the checks and conversions between it and the arrays that a task batches."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from noeira_cli.errors import UsageError
from noeira_cli.spaces.parts import ACTION_MASK, Part, as_arrays, describe_path, find_part, mask_size, parts_of

Record = dict[Any, Any]
"""What a reset or a step gave, as numbers and arrays whose shapes never change. A task stacks each entry."""
_ALSO_SUCCESS = "success"
_NUMBERS, _ARRAYS = (int, float), (np.ndarray, np.generic)


@dataclass
class Description:
    """What a task needs to know of an environment that may live in another process."""

    spaces: dict[str, tuple[Space, Space]]
    """Each agent's observation and action spaces. A Gymnasium environment has one agent, with an empty name."""
    max_episode_steps: int | None
    masked: bool
    """Whether its records hold action masks."""
    render_fps: float | None
    renders_with_mujoco: bool = False
    goal_methods: tuple[str, ...] = ()
    """Which of `compute_reward` and `compute_terminated` it has."""
    reward_wrappers: list[str] = field(default_factory=list)
    ends_by: int | None = None
    """The step by which a time limit within the environment ends an episode."""
    default_time_limit: int | None = None
    """For one with no `max_episode_steps`: a number of steps that its episodes are unlikely to reach."""
    hardware: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Instance(ABC):
    """The base of the adapters for Gymnasium and PettingZoo."""

    first_record: Record
    """That of the reset in `start`."""
    keeps_info = False

    def __init__(self, env: Any, time_limit: int | None, metric_names: Sequence[str], version: int) -> None:
        """`metric_names` are the entries of `info` that are logged. The first is the one that tells of success."""
        self.env, self.time_limit, self.metric_names = env, time_limit, metric_names
        self.version, base = version, getattr(env, "unwrapped", env)
        self.tap = RewardTap(base) if version > 1 and base is not env else None
        """For an environment with wrappers, whose records then hold its own reward as `score`."""

    @abstractmethod
    def start(self, seed: int) -> Description:
        """Check the spaces, and reset once to find out what the environment provides."""

    @abstractmethod
    def reset(self, seed: int) -> Record:
        """Start an episode."""

    @abstractmethod
    def step(self, action: Any) -> Record:
        """Apply an action that is given as plain numbers and lists, inside its space."""

    def _reset(self, seed: int) -> tuple[Any, Any]:
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if "keyword argument" not in str(error):
                raise
            raise UsageError(f"Its reset must be reset(self, *, seed=None, options=None). Now: {error}.") from None
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping | None):
            raise UsageError("Its reset must return (observation, info). The observation alone is the old Gym's way.")
        return result[0], result[1] or {}

    def _step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        if self.tap is not None:
            self.tap.take()  # a reset may have stepped it
        result = self.env.step(action)
        if not isinstance(result, (tuple, list)) or len(result) != 5:
            found = f"{len(result)} values" if isinstance(result, tuple | list) else repr(result)
            raise UsageError(f"Its step returns {found}. Return (observation, reward, terminated, truncated, info).")
        obs, reward, terminated, truncated, info = result
        return obs, reward, terminated, truncated, info if isinstance(info, (dict, Mapping)) else {}

    def _metrics(self, info: Mapping[str, Any]) -> list[float]:
        """The entries of `info` that are logged. One that is missing, or is not a number, is NaN."""
        names = self.metric_names if self.metric_names[0] in info else [_ALSO_SUCCESS, *self.metric_names[1:]]
        return [_number_or_nan(info[name]) if name in info else np.nan for name in names]


def _number_or_nan(value: Any) -> float:
    if isinstance(value, _ARRAYS) and value.dtype.kind in "biuf" and value.size == 1:
        return float(value.item())
    return float(value) if isinstance(value, _NUMBERS) else np.nan


def one_number(value: Any, name: str) -> float:
    """Read a reward or a flag, which may be an array of one number."""
    try:
        return float(value if isinstance(value, _NUMBERS) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise UsageError(f"Its step gives {name} as {value!r}. Return one number.") from None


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


class AgentAdapter:
    """Converts one agent's observations, actions and action masks."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._parts = parts_of(observation_space)
        self.observation_space = as_arrays(observation_space)
        self._arrays = [part.space for part in parts_of(self.observation_space)]
        self._forms = [(space.shape, space.dtype) for space in self._arrays]
        if not isinstance(action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise UsageError(
                f"Its action space is {action_space}. It must be a Box, Discrete, MultiDiscrete or MultiBinary."
            )
        dtype: Any = action_space.dtype
        self.action: Callable[[Any], Any] = functools.partial(np.asarray, dtype=dtype)
        """Gives an action of plain numbers its space's dtype."""
        if isinstance(action_space, spaces.Discrete):
            self.action = dtype.type
        if isinstance(action_space, spaces.MultiBinary):
            action_space = spaces.MultiDiscrete(np.full(action_space.shape, 2))
        self.action_space = action_space
        self.mask_size = mask_size(action_space)
        self._find_mask: Callable[[Any, Any], Any] | None = None

    def observation(self, obs: Any) -> list[np.ndarray]:
        """Copy out an observation's parts, each in the shape and dtype of its space."""
        arrays = []
        for index, part in enumerate(self._parts):
            value = part.pick(obs)
            fits = type(value) is np.ndarray and (value.shape, value.dtype) == self._forms[index]
            arrays.append(value.copy() if fits else _converted(value, part, self._arrays[index]))
        return arrays

    def blank(self) -> list[np.ndarray]:
        """An observation for an agent that is out of the game."""
        return [np.full(space.shape, getattr(space, "start", 0), space.dtype) for space in self._arrays]

    def choose_mask(self, obs: Any, info: Mapping[str, Any], method: Callable[[], Any] | None = None) -> list[str]:
        """Find where the masks come from, if anywhere, from a first reset. Returns a warning for each that misfits."""
        part, warnings = find_part(self.observation_space, ACTION_MASK), []
        sources: dict[str, Any] = {
            f"obs[{ACTION_MASK!r}]": part and (lambda obs, _: obs[ACTION_MASK]),
            "action_masks()": method and (lambda *_: method()),
            f"info[{ACTION_MASK!r}]": ACTION_MASK in info and (lambda _, info: info.get(ACTION_MASK)),
        }
        for name, find in sources.items():
            if find and self.mask_size and self._find_mask is None:
                if (size := len(_flat_mask(find(obs, info)))) == self.mask_size:
                    self._find_mask = find
                else:
                    warnings.append(f"{name} is ignored: it has {size} entries, for {self.mask_size} choices.")
        return warnings

    @property
    def masked(self) -> bool:
        """Whether `choose_mask` found masks."""
        return self._find_mask is not None

    def mask(self, obs: Any, info: Mapping[str, Any], ended: bool = False) -> np.ndarray:
        """Return which choices are legal. Once the episode has `ended`, the environment need not say."""
        found = self._find_mask(obs, info) if self._find_mask else None
        if found is None and (ended or not self.masked):
            return np.ones(self.mask_size, bool)
        mask = _flat_mask(found)
        if len(mask) != self.mask_size:
            raise UsageError(f"Its action mask is {found!r}. Give {self.mask_size} entries at every step.")
        if not ended and not mask.any():
            raise UsageError("Its action mask allows no action. End the episode there, or allow one.")
        return mask


def _converted(value: Any, part: Part, space: Any) -> np.ndarray:
    given = np.asarray(value if space is part.space else spaces.flatten(part.space, value))
    if given.shape != space.shape and given.squeeze().shape != tuple(n for n in space.shape if n != 1):
        problem = f"has shape {given.shape}"
    elif given.dtype.kind not in "biuf":
        problem = "is not an array of numbers"
    else:
        array = given.astype(space.dtype).reshape(space.shape)
        if given.dtype == space.dtype or space.dtype.kind == "f" or np.array_equal(array.flat, given.flat):
            return array
        problem = f"holds {given.dtype} values that {space.dtype} cannot"
    raise UsageError(f"{describe_path(part.path)} {problem}, but its space is {space}. Correct either.")


def _flat_mask(mask: Any) -> np.ndarray:
    """A MultiDiscrete's mask may be one array, or an array for each dimension."""
    parts = mask if isinstance(mask, tuple | list) else [mask]
    return np.concatenate([np.zeros(0, bool), *(np.ravel(part).astype(bool) for part in parts)])
