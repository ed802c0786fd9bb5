"""Converts between a task's spaces and what agents work with: observation vectors, and actions in ±1 or indices."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from noeira_cli.envs.leaves import Leaf
from noeira_cli.errors import UsageError, suggest
from noeira_cli.networks.heads import Categorical, without_illegal
from noeira_cli.observations import Groups, GroupSpec

_WHOLE_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64")
HUGE_BOUND = 1e15
"""An action bound from this size on, such as the largest float32, is a way of saying that there is none."""
_LISTED_BOUNDS = 1024
"""A larger Box whose bounds are all alike, such as an image, is stored with one number for each."""


class ObservationGroups(spaces.Dict):
    """An observation space of named Boxes that stay apart, each in its own shape and dtype. Floats are float32.

    The actor never sees the groups named in `critic_only`, so they may hold what only a simulator knows.
    """

    def __init__(self, groups: Mapping[str, Space], critic_only: Collection[str] = ()) -> None:
        critic_only = [critic_only] if isinstance(critic_only, str) else critic_only
        for name, box in groups.items():
            if not isinstance(name, str) or not name.isidentifier():
                raise UsageError(f"An observation group needs a name of letters, digits and underscores, not {name!r}.")
            if not isinstance(box, spaces.Box) or not (box.dtype.kind == "f" or box.dtype.name in _WHOLE_DTYPES):
                raise UsageError(f"The group {name} must be a Box of floats or {', '.join(_WHOLE_DTYPES)}, not {box}.")
        for name in critic_only:
            if name not in groups:
                raise UsageError(f"critic_only names {name!r}, which is not a group. {suggest(str(name), groups)}")
        if groups.keys() <= set(critic_only):
            raise UsageError("The actor would see nothing. Give ObservationGroups a group that is not critic_only.")
        super().__init__(sorted(groups.items(), key=lambda item: item[0] in critic_only))
        self.critic_only = tuple(name for name in groups if name in critic_only)

    def __eq__(self, other: Any) -> bool:
        return groups_in(self) == groups_in(other) and super().__eq__(other)


def groups_in(space: Space) -> Groups:
    """Return the groups of an `ObservationGroups`. Any other space has none: its observations are flattened."""
    if not isinstance(space, ObservationGroups):
        return ()
    dtypes = {name: "float32" if box.dtype.kind == "f" else box.dtype.name for name, box in space.items()}  # type: ignore[union-attr]
    return tuple(
        GroupSpec(name, box.shape or (), getattr(torch, dtypes[name]), name in space.critic_only)
        for name, box in space.items()
    )


def encoded_box(leaf: Leaf) -> spaces.Box:
    """The space of a leaf as a task gives it: bytes as they are, choices one-hot, and any other number as a float."""
    if leaf.one_hot:
        return spaces.Box(0, 1, (leaf.size,))
    if isinstance(leaf.space, spaces.MultiBinary):
        return spaces.Box(0, 1, leaf.space.shape, np.uint8)
    is_kept = leaf.space.dtype.kind == "f" or leaf.space.dtype.name in _WHOLE_DTYPES
    return leaf.space if is_kept else spaces.Box(-np.inf, np.inf, leaf.space.shape)


def seen_by_actor(space: Space) -> Space:
    """The observation space without its critic-only groups."""
    if not isinstance(space, ObservationGroups):
        return space
    return ObservationGroups({name: box for name, box in space.items() if name not in space.critic_only})


def observation_size(space: Space) -> int:
    """The width of a flattened observation."""
    if isinstance(space, spaces.Box):
        return math.prod(space.shape)
    if isinstance(space, spaces.Dict):
        if any(isinstance(part, ObservationGroups) for part in space.values()):
            raise UsageError("ObservationGroups must be the whole observation space, not an entry of a Dict.")
        return sum(observation_size(part) for part in space.values())
    raise UsageError(f"An observation space must be a Box, or a Dict of Boxes, not {space}. One-hot encode it.")


def flatten(space: Space, obs: Any) -> Tensor:
    """Flatten observations to [B, O] float32. A Dict's entries are concatenated in the space's order."""
    if isinstance(obs, Mapping):
        assert isinstance(space, spaces.Dict)
        return torch.cat([flatten(part, obs[key]) for key, part in space.items()], dim=1)
    return obs.reshape(len(obs), -1).float()


def is_discrete(space: Space) -> bool:
    """Whether an action space is Discrete or MultiDiscrete, rather than a Box. Any other raises."""
    if isinstance(space, spaces.Box):
        return False
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return True
    raise UsageError(f"An action space must be a Box, Discrete or MultiDiscrete, not {space}.")


class BoxActions(nn.Module):
    """Rescales [-1, 1] to a Box. A missing bound is taken to be 2 from the other, or ±1 if both are missing."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.shape = space.shape
        self.width, self.choices = math.prod(space.shape), ()
        self.whole = not np.issubdtype(space.dtype, np.floating)
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        low = np.where(np.abs(low) < HUGE_BOUND, low, np.where(np.abs(high) < HUGE_BOUND, high - 2, -1))
        high = np.where(np.abs(high) < HUGE_BOUND, high, low + 2)
        bounds = {"centre": (high + low) / 2, "radius": (high - low) / 2}
        bounds |= {"low": _rounded_towards(low, high), "high": _rounded_towards(high, low)}
        for name, value in bounds.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        scaled = (self.centre + self.radius * action).clamp(self.low, self.high).reshape(-1, *self.shape)
        return scaled.round() if self.whole else scaled

    def random(self, batch: int) -> Tensor:
        """Sample uniform actions in the agent's form, within [-1, 1]."""
        return 2 * torch.rand(batch, self.width, device=self.low.device) - 1


def _rounded_towards(bound: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Round a bound to float32 without passing it."""
    nearest = bound.astype(np.float32)
    return np.where((nearest - bound) * (other - bound) < 0, np.nextafter(nearest, other.astype(np.float32)), nearest)


def box_within(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    """A float32 Box that rounding has not taken past these bounds."""
    return spaces.Box(_rounded_towards(low, high), _rounded_towards(high, low))


def has_huge_bound(space: Space) -> bool:
    """Whether it is a Box with a finite bound that `BoxActions` takes for none."""
    sizes = np.abs(np.array([space.low, space.high], np.float64)) if isinstance(space, spaces.Box) else np.zeros(0)
    return bool((np.isfinite(sizes) & (sizes >= HUGE_BOUND)).any())


class ChoiceActions(nn.Module):
    """Turns an index for each dimension, [B, dimensions], into a Discrete or MultiDiscrete action."""

    sizes: Tensor
    start: Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        self.choices = tuple(np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist())
        self.shape, self.width = space.shape or (), len(self.choices)
        self.register_buffer("sizes", torch.tensor(self.choices), persistent=False)
        self.register_buffer("start", torch.tensor(np.ravel(space.start).tolist()), persistent=False)
        self.distribution = Categorical(self.choices)

    def forward(self, action: Tensor) -> Tensor:
        return (action.long() + self.start).reshape(-1, *self.shape)

    def random(self, batch: int) -> Tensor:
        """Sample uniform actions in the agent's form: an index for each dimension."""
        return torch.randint(2**62, (batch, self.width), device=self.sizes.device) % self.sizes

    def random_legal(self, mask: Tensor) -> Tensor:
        """Sample uniformly among the choices that `mask`, [B, all choices], allows."""
        return self.distribution.sample(without_illegal(torch.zeros_like(mask, dtype=torch.float32), mask))


Actions = BoxActions | ChoiceActions
"""`width` is that of an agent's action, and `choices` has the size of each discrete dimension."""


def actions_for(space: Any) -> Actions:
    """Return the module that converts an agent's actions to those of `space`."""
    return ChoiceActions(space) if is_discrete(space) else BoxActions(space)


def to_plain(space: Space) -> dict[str, Any]:
    """A space as plain data, for checkpoints."""
    if isinstance(space, spaces.Dict):
        plain = {"type": "Dict", "spaces": {key: to_plain(part) for key, part in space.items()}}
        return plain | {"critic_only": list(space.critic_only)} if isinstance(space, ObservationGroups) else plain
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [to_plain(part) for part in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, spaces.Box):
        low, high, more = space.low, space.high, {}
        if low.size > _LISTED_BOUNDS and low.min() == low.max() and high.min() == high.max():
            low, high, more = low.min(), high.max(), {"shape": list(space.shape)}
        return {"type": "Box", "low": low.tolist(), "high": high.tolist(), "dtype": str(space.dtype)} | more
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    assert isinstance(space, spaces.MultiDiscrete)
    return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}


def from_plain(plain: dict[str, Any]) -> Space:
    """The inverse of `to_plain`."""
    if plain["type"] == "Dict":
        parts = {key: from_plain(part) for key, part in plain["spaces"].items()}
        if "critic_only" in plain:
            return ObservationGroups(parts, plain["critic_only"])
        return spaces.Dict([*parts.items()])
    if plain["type"] == "Tuple":
        return spaces.Tuple([from_plain(part) for part in plain["spaces"]])
    if plain["type"] == "MultiBinary":
        return spaces.MultiBinary(plain["shape"])
    if plain["type"] == "Box":
        dtype, shape = np.dtype(plain["dtype"]).type, plain.get("shape", np.shape(plain["low"]))
        return spaces.Box(np.full(shape, plain["low"], dtype), np.full(shape, plain["high"], dtype), dtype=dtype)
    if plain["type"] == "Discrete":
        return spaces.Discrete(plain["n"], start=plain["start"])
    return spaces.MultiDiscrete(plain["nvec"], start=plain["start"])


def pair_to_plain(observation_space: Space, action_space: Space) -> dict[str, Any]:
    """Convert an observation space and an action space to plain data."""
    return {"observation": to_plain(observation_space), "action": to_plain(action_space)}


def pair_from_plain(plain: dict[str, Any]) -> tuple[Space, Space]:
    """The inverse of `pair_to_plain`."""
    return from_plain(plain["observation"]), from_plain(plain["action"])
