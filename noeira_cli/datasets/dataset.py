"""A source of transitions that has been checked against a task, and is read in the form in which an agent stores it."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from noeira_cli.datasets.files import MASKS, Arrays
from noeira_cli.datasets.source import Source
from noeira_cli.envs.actions import BoxActions
from noeira_cli.envs.env import Env
from noeira_cli.errors import RunError, UsageError, log
from noeira_cli.spaces.observations import Observations
from noeira_cli.spaces.parts import source_of

MOST_LANES = 256
"""A replay that holds only data is filled as if by up to so many environments."""
_LONGEST = 10_000
"""A longer episode is stored in parts, as if it had this time limit, so that lanes can share it."""
_ROUNDING = 1e-4


class Piece(NamedTuple):
    """Whole episodes. Observations are as the env gives them, and actions are in the agent's form."""

    arrays: Arrays
    starts: np.ndarray
    """Each episode's first row."""

    def lanes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Deal the episodes out evenly to `count` lanes. Returns each one's first row, and the row after its last."""
        rows = len(self.arrays["reward"])
        starts = np.append(np.flatnonzero(self.arrays["done"][:-1]) + 1, rows)
        edges = np.append(0, starts[np.searchsorted(starts, np.arange(1, count + 1) * rows / count)])
        return edges[:-1], edges[1:]


class Dataset:
    """Building one reads all the data, to check and measure it, and keeps none of it."""

    def __init__(self, source: Source, env: Env) -> None:
        self.source, self.env = source, env
        self.count, self.longest_episode, self.digest = 0, 0, ""
        episodes, sizes = [], []
        for piece in self.pieces():
            reward = piece.arrays["reward"]
            lengths = np.diff(piece.starts, append=len(reward))
            ended = piece.arrays["terminated"][piece.starts + lengths - 1]
            episodes.append((np.add.reduceat(reward, piece.starts, dtype=np.float64), lengths, ended))
            self.count, self.longest_episode = self.count + len(reward), max(self.longest_episode, int(lengths.max()))
            sizes.append((len(reward), int(piece.arrays["done"].sum())))
        if not self.count:
            raise UsageError(f"{source.where}: it holds no transitions.")
        returns, lengths, ended = map(np.concatenate, zip(*episodes, strict=True))
        self.returns = returns[ended | (lengths >= self.longest_episode - 1)]  # a time limit's step may be left out
        """Each whole episode's: one that ended, or that ran as long as any. The others were cut short."""
        self.lanes = min(MOST_LANES, max(count for _, count in sizes))
        self.most_steps = sum(rows // self.lanes + 1 + min(self.longest_episode, _LONGEST) for rows, _ in sizes)
        """The most that a lane can be dealt, with the padding that ends each piece."""
        self.most_starts = sum(count + self.lanes for _, count in sizes)
        """The most times that the lanes can begin an episode, or a stretch of padding."""
        cut = len(returns) - len(self.returns)
        log.info(
            f"{source.where.partition('=')[0]}: {self.count:,} transitions in {len(self.returns):,} episodes, "
            f"with a mean return of {self.returns.mean():,.1f}{f', and {cut:,} cut short' * bool(cut)}"
        )

    def pieces(self) -> Iterator[Piece]:
        """Read the data. Its `digest` is of these arrays, so it does not depend on the format."""
        hashes: dict[str, Any] = {}
        first_row = 0
        with self.source.blamed():
            for given in self.source.pieces():
                piece = self._fitted(given, first_row)
                first_row += len(given["reward"])
                given.clear()
                for name, array in piece.arrays.items():
                    hashes.setdefault(name, hashlib.sha256()).update(np.ascontiguousarray(array))
                yield piece
        digest = hashlib.sha256(b"".join(one.digest() for one in hashes.values())).hexdigest()
        if self.digest not in ("", digest):
            raise RunError(f"{self.source.where} changed while it was being read. Use a finished copy.")
        self.digest = digest

    def _fitted(self, given: Arrays, first_row: int) -> Piece:
        arrays = self._observations(given, "obs") | self._observations(given, "next_obs")
        done = given["terminated"] | given["truncated"]
        for name in [name for name in arrays if name.startswith("obs")]:
            done[_jumps(arrays[name], arrays[f"next_{name}"])] = True
        starts = np.append(0, np.flatnonzero(done[:-1]) + 1)
        age = np.arange(len(done)) - np.repeat(starts, np.diff(starts, append=len(done)))
        done |= age % _LONGEST == _LONGEST - 1
        if self.env.masked:
            arrays |= {name: self._shaped(given, name, self.env.final_mask.shape[1:], "bool") for name in MASKS}
        arrays |= {"action": self._actions(given, first_row), "reward": self._shaped(given, "reward", (), "float32")}
        return Piece(arrays | {"terminated": given["terminated"], "done": done}, starts)

    def _observations(self, given: Arrays, kind: str) -> Arrays:
        """Data may have a lone group whole, or a flat observation in its named parts."""
        space, groups, count = self.env.observation_space, self.env.observation_groups, len(given["reward"])
        if groups:
            names = [kind] if len(groups) == 1 and kind in given else [f"{kind}/{group.name}" for group in groups]
            found = zip(names, groups, strict=True)
            return {f"{kind}/{one.name}": self._shaped(given, name, one.space.shape, one.dtype) for name, one in found}
        parts = Observations.of(space).parts
        if kind not in given and parts[0].path:
            columns = [self._shaped(given, f"{kind}/{part.name}", (part.size,), "float32") for part in parts]
            return {kind: np.concatenate(columns, axis=1)}
        own = source_of(space) or space
        shape = own.shape if isinstance(own, spaces.Box) else (self.env.observation_size,)
        return {kind: self._shaped(given, kind, shape, "float32").reshape(count, -1)}

    def _shaped(self, given: Arrays, name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """One array, with rows of this shape. It may have them flattened, but not with their axes in another order."""
        own_name = self.source.own_name
        if name not in given:
            raise UsageError(
                f"this task needs an array named {own_name(name)}, among {', '.join(map(own_name, given))}."
            )
        array = given[name]
        theirs, ours = ([side for side in one if side != 1] for one in (array.shape[1:], shape))
        if math.prod(theirs) != math.prod(ours) or (theirs != ours and min(len(theirs), len(ours)) > 1):
            raise UsageError(
                f"{own_name(name)} has rows of shape {list(array.shape[1:])}, and this task needs {list(shape)}. "
                "Use the task that the data is from."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(dtype, copy=False)
        is_kept = np.isfinite(converted) if converted.dtype.kind == "f" else converted == array
        if dtype != "bool" and not is_kept.all():
            raise UsageError(f"{own_name(name)} holds {array[~is_kept][0]}, which this task's {dtype} cannot.")
        return converted.reshape(len(array), *shape)

    def _actions(self, given: Arrays, first_row: int) -> np.ndarray:
        """Convert actions from the task's units, and refuse any outside its action space."""
        sampler = self.env.sampler
        action = self._shaped(given, "action", (sampler.width,), "float64")
        if isinstance(sampler, BoxActions):
            centre, radius = sampler.centre.cpu().numpy(), sampler.radius.cpu().numpy()
            action = (action - centre) / np.where(radius > 0, radius, 1)
            outside, action = np.abs(action) > (radius > 0) + _ROUNDING, action.clip(-1, 1)
        else:
            action = action - sampler.start.cpu().numpy()
            outside = (action < 0) | (action >= sampler.choices) | (action != action.round())
        if outside.any():
            row = outside.any(1).argmax()
            raise UsageError(
                f"{self.source.own_name('action')} in row {first_row + row:,}, {given['action'][row].tolist()}, "
                f"is outside {self.env.action_space}. Give actions in the task's own units."
            )
        return action.astype(np.float32)


def _jumps(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """The rows that the next one does not follow on from. No return or sequence may cross them."""
    later, earlier = obs.reshape(len(obs), -1)[1:], next_obs.reshape(len(obs), -1)[:-1]
    rows = np.flatnonzero((later != earlier).any(1))
    return rows[~np.isclose(later[rows], earlier[rows], atol=1e-5).all(1)]
