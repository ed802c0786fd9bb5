"""Observation spaces: their parts, where each lies in the flat vector, the groups that stay apart, and plain forms.

It imports no torch, so that an environment's worker processes start quickly.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from noeira_cli.errors import UsageError, suggest

Path = tuple[str | int, ...]
ACTION_MASK = "action_mask"


class Part(NamedTuple):
    """One array of an observation. `path` has the keys that lead to it, and `start` is its first flat column."""

    name: str
    """Its path as an identifier, which names it as an observation group."""
    path: Path
    space: Any
    start: int
    size: int
    critic_only: bool

    @property
    def dtype(self) -> str:
        """The name of its dtype as an observation group."""
        return "float32" if self.space.dtype.kind == "f" else self.space.dtype.name

    @property
    def columns(self) -> slice:
        """Its columns in the flat observation."""
        return slice(self.start, self.start + self.size)

    @property
    def one_hot(self) -> bool:
        """Whether it holds choices, which are one-hot encoded."""
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    def pick(self, obs: Any) -> Any:
        """Take its value out of a nested observation."""
        try:
            for key in self.path:
                obs = obs[key]
        except (LookupError, TypeError):
            raise UsageError(f"The observation has no {describe_path(self.path)}, which its space declares.") from None
        return obs

    def encode(self, batch: np.ndarray) -> np.ndarray:
        """Flatten a batch of its values to [B, size], as `gymnasium.spaces.flatten` does one."""
        rows = batch.reshape(len(batch), -1)
        if not self.one_hot:
            return rows
        counts = np.ravel(self.space.n if isinstance(self.space, spaces.Discrete) else self.space.nvec).astype(np.int64)
        choices = rows.astype(np.int64) - np.ravel(self.space.start)
        if (outside := (choices < 0) | (choices >= counts)).any():
            raise UsageError(
                f"{describe_path(self.path)} holds {rows[outside][0]}, which is outside {self.space}. "
                "Widen the observation space, or correct the observation."
            )
        encoded = np.zeros((len(rows), self.size), np.float32)
        np.put_along_axis(encoded, choices + counts.cumsum() - counts, 1, axis=1)
        return encoded


def describe_path(path: Path) -> str:
    """Write a path as Python would index an observation."""
    return "obs" + "".join(f"[{key!r}]" for key in path)


Parts = tuple[Part, ...]


def parts_of(space: Space) -> Parts:
    """The space's arrays, in the order in which they are flattened."""
    found: list[Part] = []
    for path, part in _walk(space, ()):
        try:
            size = spaces.flatdim(part)
        except (ValueError, NotImplementedError):
            raise UsageError(
                f"{describe_path(path)} is a {type(part).__name__}, which is no fixed number of values. Pad it into a "
                "Box, or drop it with a wrapper, as in env.wrappers=[{FilterObservation:{filter_keys:[KEY]}}]."
            ) from None
        name = re.sub(r"\W", "_", "_".join(map(str, path)))
        start, is_hidden = sum(earlier.size for earlier in found), name in getattr(space, "critic_only", ())
        found.append(Part(name if name.isidentifier() else f"obs{name}", path, part, start, int(size), is_hidden))
    return tuple(found)


def _walk(space: Space, path: Path) -> Iterator[tuple[Path, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, Mapping) else enumerate(space):
            yield from _walk(part, (*path, key))
    else:
        yield path, space


def find_part(space: Space, key: str) -> Part | None:
    """Return the array that a Dict observation holds under `key`, or None."""
    return next((part for part in parts_of(space) if part.path == (key,)), None)


def mask_size(action_space: Space) -> int:
    """The width of a mask: the number of choices over all dimensions, or 0 for continuous actions."""
    return 0 if isinstance(action_space, spaces.Box) else int(spaces.flatdim(action_space))


def as_arrays(space: Space) -> Space:
    """Replace each part that is not an array, such as a Text, with the Box that Gymnasium flattens it to."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, as_arrays(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([as_arrays(part) for part in space])
    is_array = isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    return space if is_array else spaces.flatten_space(space)


_WHOLE_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64")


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
        return super().__eq__(other) and groups_in(self) == groups_in(other)


def groups_in(space: Space) -> Parts:
    """Return the groups of an `ObservationGroups`. Any other space has none: its observations are flattened."""
    return parts_of(space) if isinstance(space, ObservationGroups) else ()


def made_from(space: Any, source: Space | None) -> Any:
    """Mark a task's observation space as made from another library's, which policies then take too."""
    space.source = source
    return space


def source_of(space: Space) -> Space | None:
    """The space that `made_from` marked it with, if any."""
    return getattr(space, "source", None)


def encoded_box(part: Part) -> spaces.Box:
    """The space of a part as a task gives it: bytes as they are, choices one-hot, and any other number as a float."""
    if part.one_hot:
        return spaces.Box(0, 1, (part.size,))
    if isinstance(part.space, spaces.MultiBinary):
        return spaces.Box(0, 1, part.space.shape, np.uint8)
    is_kept = part.space.dtype.kind == "f" or part.space.dtype.name in _WHOLE_DTYPES
    return part.space if is_kept else spaces.Box(-np.inf, np.inf, part.space.shape)


def seen_by_actor(space: Space) -> Space:
    """The observation space without its critic-only groups."""
    if not isinstance(space, ObservationGroups) or not space.critic_only:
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


_LISTED_BOUNDS = 1024
"""A larger Box whose bounds are all alike, such as an image, is stored with one number for each."""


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
    plain, source = (
        {"observation": to_plain(observation_space), "action": to_plain(action_space)},
        source_of(observation_space),
    )
    return plain if source is None else plain | {"own_observation": to_plain(source)}


def pair_from_plain(plain: dict[str, Any]) -> tuple[Space, Space]:
    """The inverse of `pair_to_plain`."""
    source = from_plain(plain["own_observation"]) if "own_observation" in plain else None
    return made_from(from_plain(plain["observation"]), source), from_plain(plain["action"])
