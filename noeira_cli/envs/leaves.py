"""The leaves of a nested observation space, and where each lies in the flat observation vector."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from noeira_cli.errors import UsageError

Path = tuple[str | int, ...]
ACTION_MASK = "action_mask"


class Leaf(NamedTuple):
    """One array of an observation. `path` has the keys that lead to it, and `start` is its first flat column."""

    path: Path
    space: Any
    start: int
    size: int

    @property
    def name(self) -> str:
        """Its path as an identifier, which names its observation group."""
        name = re.sub(r"\W", "_", "_".join(map(str, self.path)))
        return name if name.isidentifier() else f"obs{name}"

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


def leaves_of(space: Space) -> list[Leaf]:
    """List the space's leaves, in the order in which they are flattened."""
    found: list[Leaf] = []
    for path, part in _walk(space, ()):
        try:
            size = spaces.flatdim(part)
        except (ValueError, NotImplementedError):
            raise UsageError(
                f"{describe_path(path)} is a {type(part).__name__}, which is no fixed number of values. Pad it into a "
                "Box, or drop it with a wrapper, as in env.wrappers=[{FilterObservation:{filter_keys:[KEY]}}]."
            ) from None
        found.append(Leaf(path, part, sum(leaf.size for leaf in found), int(size)))
    return found


def _walk(space: Space, path: Path) -> Iterator[tuple[Path, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, Mapping) else enumerate(space):
            yield from _walk(part, (*path, key))
    else:
        yield path, space


def find_leaf(space: Space, key: str) -> Leaf | None:
    """Return the array that a Dict observation holds under `key`, or None."""
    return next((leaf for leaf in leaves_of(space) if leaf.path == (key,)), None)


def mask_size(action_space: Space) -> int:
    """The width of a mask: the number of choices over all dimensions, or 0 for continuous actions."""
    return 0 if isinstance(action_space, spaces.Box) else int(spaces.flatdim(action_space))


def as_arrays(space: Space) -> Space:
    """Replace each leaf that is not an array, such as a Text, with the Box that Gymnasium flattens it to."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, as_arrays(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([as_arrays(part) for part in space])
    is_array = isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    return space if is_array else spaces.flatten_space(space)
