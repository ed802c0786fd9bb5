"""Where transitions come from, brought to one form: our names, finite numbers, and pieces of whole episodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from noeira_cli.datasets import files, minari_sets
from noeira_cli.datasets.files import D4RL, Arrays
from noeira_cli.errors import UsageError, log
from noeira_cli.spaces.parts import ObservationGroups
from noeira_cli.system.files import MINARI

PIECE_BYTES = 16 << 20
"""Data is held in pieces of about this size, so that loading needs little more memory than the replay."""
_OURS = {theirs: ours for ours, theirs in D4RL.items()}


class Source:
    """`chunks` reads all the rows afresh at each call. `where` is the setting that names them, for messages.

    `action_space` reads that, in a format that records it.
    """

    def __init__(
        self, where: str, chunks: Callable[[], Iterator[Arrays]], action_space: Callable[[], Space] | None = None
    ) -> None:
        self.where, self._chunks, self._action_space, self._is_d4rl = where, chunks, action_space, False

    @classmethod
    def of(cls, key: str, place: str) -> "Source":
        """That of a file or of `minari:ID`, which the setting `key` names."""
        if place.startswith(MINARI):
            name = place.removeprefix(MINARI)
            return cls(f"{key}={place}", lambda: minari_sets.episodes(name), lambda: minari_sets.action_space(name))
        return cls(f"{key}={place}", lambda: files.chunks(Path(place)))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Begin each UsageError from the block with the setting."""
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.where}: {error}") from None

    def own_name(self, name: str) -> str:
        """What the data itself calls one of our arrays."""
        return _renamed(name, D4RL) if self._is_d4rl else name

    def pieces(self) -> Iterator[Arrays]:
        """Yield all the transitions. `terminated` and `truncated` are booleans, and each piece ends with one true."""
        held: list[Arrays] = []
        size = first_row = 0
        for chunk in self._chunks():
            chunk = self._checked(chunk, first_row)
            first_row += len(chunk["reward"])
            size += sum(array.nbytes for array in chunk.values())
            if size >= PIECE_BYTES and len(ends := np.flatnonzero(chunk["terminated"] | chunk["truncated"])):
                held.append({name: array[: ends[-1] + 1] for name, array in chunk.items()})
                chunk, size = {name: array[ends[-1] + 1 :] for name, array in chunk.items()}, 0
                yield from _joined(held)
            held += [chunk] if len(chunk["reward"]) else []
        yield from _joined(held)

    def _checked(self, chunk: Arrays, first_row: int) -> Arrays:
        self._is_d4rl = D4RL["action"] in chunk and "action" not in chunk
        if self._is_d4rl:
            chunk = {_renamed(name, _OURS): array for name, array in chunk.items()}
        kinds = {name.partition("/")[0] for name in chunk}
        for name in ("obs", "action", "reward", "terminated"):
            if name not in (kinds if name == "obs" else chunk):
                has = ", ".join(map(self.own_name, chunk))
                raise UsageError(f"it has no array named {self.own_name(name)}, only {has}.")
        if not kinds & {"truncated", "next_obs"}:
            flags, following = map(self.own_name, ("truncated", "next_obs"))
            raise UsageError(f"it has neither {flags} nor {following}, so time limits cannot be found. Add either.")
        chunk.setdefault("truncated", np.zeros(len(chunk["reward"]), bool))
        for name, array in chunk.items():
            if array.dtype.kind not in "biuf":
                raise UsageError(f"{self.own_name(name)} must hold numbers, not {array.dtype}.")
            if not (finite := np.isfinite(array)).all():
                row = first_row + np.argwhere(~finite)[0, 0]
                raise UsageError(f"{self.own_name(name)} must hold only finite numbers, and row {row:,} does not.")
        for name in ("reward", "terminated", "truncated"):
            if chunk[name].size != len(chunk[name]):
                raise UsageError(f"{self.own_name(name)} needs one number a row, not {list(chunk[name].shape[1:])}.")
            chunk[name] = chunk[name].ravel() if name == "reward" else chunk[name].ravel() != 0
        if self._is_d4rl:  # its own loader never takes the last step before a time limit for an ending
            chunk["terminated"] &= ~chunk["truncated"]
        return chunk

    def guess_spaces(self, action_bounds: Any) -> tuple[Space, Space]:
        """The observation and action spaces that the data suggests, where there is no environment to ask."""
        lows, highs, boxes = [], [], {}
        with self.blamed():
            for piece in self.pieces():
                lows.append(piece["action"].min(0))
                highs.append(piece["action"].max(0))
                boxes = {name: _box_for(array) for name, array in piece.items() if name.partition("/")[0] == "obs"}
            if not boxes:
                raise UsageError("it holds no transitions.")
            groups = {name.partition("/")[2]: box for name, box in boxes.items()}
            observations = boxes["obs"] if "obs" in boxes else ObservationGroups(groups)
        if self._action_space and not action_bounds:
            actions, how = self._action_space(), "as the data records"
        else:
            actions = _action_space(np.min(lows, 0), np.max(highs, 0), action_bounds)
            how = "as env.action_bounds says" if action_bounds else "going by the data; env.action_bounds sets others"
        log.info(f"env: none, so nothing is evaluated. Actions are in {actions} ({how})")
        return observations, actions


def _renamed(name: str, names: dict[str, str]) -> str:
    kind, slash, group = name.partition("/")
    return names.get(kind, kind) + slash + group


def _joined(held: list[Arrays]) -> Iterator[Arrays]:
    """Empty `held` into one piece. If it has no `next_obs`, that is the next row's, which an episode's last lacks."""
    if not held:
        return
    piece = {name: np.concatenate([chunk[name] for chunk in held]) for name in held[0]}
    held.clear()
    piece["truncated"][-1] = True
    if not any(name.startswith("next_obs") for name in piece):
        rows, ended = np.arange(len(piece["reward"])), piece["terminated"]
        usable = ended | ~piece["truncated"]
        following = np.where(ended | ~usable, rows, rows + 1)  # nothing is learned from what follows an ending
        piece |= {f"next_{name}": array[following] for name, array in piece.items() if name.startswith("obs")}
        piece["truncated"][:-1] |= ~usable[1:]
        piece = {name: array[usable] for name, array in piece.items()}
    if len(piece["reward"]):
        yield piece


def _box_for(array: np.ndarray) -> spaces.Box:
    shape = array.shape[1:] or (1,)
    return spaces.Box(0, 255, shape, np.uint8) if array.dtype == np.uint8 else spaces.Box(-np.inf, np.inf, shape)


def _action_space(low: np.ndarray, high: np.ndarray, bounds: Any) -> Space:
    """Whole numbers are choices. Other actions are in ±1 if they fit there, and else within the range that was seen."""
    if bounds:
        try:
            low, high = (np.broadcast_to(np.float32(bound), low.shape or (1,)) for bound in bounds)
            return spaces.Box(low, high)
        except ValueError:
            raise UsageError(
                f"env.action_bounds must be [low, high], for actions of shape {list(low.shape)}."
            ) from None
    if low.dtype.kind != "f":
        start = np.minimum(low, 0).astype(np.int64)
        counts = high - start + 1
        return spaces.MultiDiscrete(counts, start=start) if low.shape else spaces.Discrete(counts, start=start)
    if max(-low.min(), high.max()) <= 1:
        return spaces.Box(-1, 1, low.shape or (1,))
    return spaces.Box(np.atleast_1d(np.float32(low)), np.atleast_1d(np.float32(high)))
