"""The .npz file of transitions that `eval record=` writes and `replay.preload` reads.

Each array has a row for each transition, and an episode's rows lie together and in order. `obs` and `next_obs` are
flat, or else there is an `obs/NAME` and a `next_obs/NAME` for each group. `action` is in the task's units.
"""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from noeira_cli.errors import UsageError, first_line
from noeira_cli.files import atomic

Arrays = dict[str, np.ndarray]
MASKS = ("action_mask", "next_action_mask")


def write(path: Path, arrays: Arrays) -> None:
    """Save the file atomically."""
    with atomic(path) as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def read(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    """Load the arrays named in `shapes`, each of which must have rows of that shape and only finite numbers."""
    where = f"replay.preload={path}"
    try:
        with np.load(path, allow_pickle=False) as file:
            if missing := [name for name in shapes if name not in file]:
                raise UsageError(
                    f"{where} has no array named {missing[0]}. This task needs {', '.join(shapes)}, and the file has "
                    f"{', '.join(file)}. Record it on this task, with noeira eval record=FILE.npz."
                )
            arrays = {name: file[name] for name in shapes}
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{where} cannot be read as an .npz file of numbers ({first_line(error)}).") from None
    count = arrays["reward"].size
    if not count:
        raise UsageError(f"{where} holds no transitions.")
    for name, array in arrays.items():
        if array.shape != (count, *shapes[name]):
            raise UsageError(
                f"{where}: {name} has shape {list(array.shape)}, and this task needs {[count, *shapes[name]]}. "
                "Record it on the task that you are training."
            )
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise UsageError(f"{where}: {name} must hold only finite numbers.")
    return arrays
