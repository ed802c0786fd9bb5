"""Reads .npz and .hdf5 files of transitions, ours and D4RL's, a few rows at a time, and writes ours.

In ours, each array has a row for each transition, and an episode's rows lie together and in order. `obs` and `next_obs`
are whole, or else there is an `obs/NAME` and a `next_obs/NAME` for each group. `action` is in the task's units.
"""

import importlib
import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from noeira_cli.errors import UsageError, first_line
from noeira_cli.system.files import atomic

Arrays = dict[str, np.ndarray]
MASKS = ("action_mask", "next_action_mask")
D4RL = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
}
"""Its name for each of our arrays."""
_CHUNK_BYTES = 1 << 20


def library(name: str) -> Any:
    """Import a library of the `datasets` extra."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError('it needs the `datasets` extra. Run: pip install "minari[hdf5]"') from None


def write(path: Path, arrays: Arrays) -> None:
    """Save an .npz file atomically."""
    with atomic(path) as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def chunks(path: Path) -> Iterator[Arrays]:
    """Yield the file's rows in order, under its own names. Arrays that neither format has are never read."""
    try:
        with ExitStack() as stack:
            columns = _hdf5(path, stack) if path.suffix.lower() in (".hdf5", ".h5") else _npz(path, stack)
            if not columns:
                raise UsageError(f"it has none of the arrays {', '.join(D4RL)}, nor of D4RL's.")
            counts = {name: column.shape[0] if column.shape else 0 for name, column in columns.items()}
            if len(set(counts.values())) > 1:
                listed = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
                raise UsageError(f"each array needs one row for each transition, but {listed}.")
            row_bytes = sum(math.prod(one.shape[1:]) * one.dtype.itemsize for one in columns.values())
            count, rows = max(counts.values()), 1 + _CHUNK_BYTES // max(row_bytes, 1)
            for start in range(0, count, rows):
                yield {name: column[start : min(start + rows, count)] for name, column in columns.items()}
    except UsageError:
        raise
    except Exception as error:  # damage can surface as nearly any error
        raise UsageError(f"it cannot be read as an .npz or .hdf5 file of numbers ({first_line(error)}).") from None


def _is_known(name: str) -> bool:
    return name.partition("/")[0] in (*D4RL, *D4RL.values(), *MASKS)


def _hdf5(path: Path, stack: ExitStack) -> dict[str, Any]:
    h5py, names = library("h5py"), list[str]()
    file = stack.enter_context(h5py.File(path, "r"))
    file.visit(names.append)
    return {name: file[name] for name in filter(_is_known, names) if isinstance(file[name], h5py.Dataset)}


def _npz(path: Path, stack: ExitStack) -> dict[str, Any]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    members = {member.removesuffix(".npy"): member for member in archive.namelist()}
    return {name: _streamed(stack.enter_context(archive.open(members[name]))) for name in filter(_is_known, members)}


def _streamed(file: IO[bytes]) -> Any:
    """An .npy file's array. NumPy would read all of it at once, which only one that is not stored by rows needs."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(file)
        if not (by_columns or dtype.hasobject):
            return _Rows(file, shape, dtype)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


class _Rows:
    """An array in a stream. Each slice must begin where the last one ended."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.file, self.shape, self.dtype = file, shape, dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        shape = (rows.stop - rows.start, *self.shape[1:])
        return np.frombuffer(self.file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)
