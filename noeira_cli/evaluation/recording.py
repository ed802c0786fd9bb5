"""Records episodes, and reads them back: the .npz file that `eval record=` writes and `replay.preload` reads.

Each array has a row for each transition, and an episode's rows lie together and in order. `obs` and `next_obs` are
flat, or else there is an `obs/NAME` and a `next_obs/NAME` for each group. `action` is in the task's units.
"""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noeira_cli.envs.env import Env, Step
from noeira_cli.errors import UsageError, first_line
from noeira_cli.system.files import atomic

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


def named_parts(name: str, obs: Any) -> dict[str, Tensor]:
    """An observation as the file names it: whole, or group by group."""
    if isinstance(obs, Tensor):
        return {name: obs}
    return {f"{name}/{group}": obs[group] for group in getattr(obs, "names", obs)}


class Recorder:
    """Give `add` each step of all environments, and `arrays` sorts them into episodes."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self._steps: list[dict[str, Tensor]] = []

    def add(self, obs: Any, mask: Tensor | None, action: Tensor, step: Step, counted: Tensor) -> None:
        """Record the environments where `counted` is true. `mask` is the action mask that went with `obs`."""
        fields = named_parts("obs", obs) | named_parts("next_obs", step.final_obs)
        fields |= {"action": action, "reward": step.reward, "terminated": step.terminated}
        fields |= {"truncated": step.truncated & ~step.terminated, "diverged": step.diverged}
        fields |= {} if mask is None else dict(zip(MASKS, (mask, self.env.final_mask), strict=True))
        fields["env"] = torch.arange(self.env.num_envs)
        self._steps.append({name: field.cpu()[counted.cpu()] for name, field in fields.items()})

    def arrays(self) -> Arrays:
        """The transitions. A step that diverged is left out, and the one before it is marked truncated."""
        joined = {name: torch.cat([step[name] for step in self._steps]).numpy() for name in self._steps[0]}
        order = np.argsort(joined.pop("env"), kind="stable")
        arrays = {name: array[order] for name, array in joined.items()}
        diverged = arrays.pop("diverged")
        arrays["truncated"][:-1] |= diverged[1:] & ~arrays["terminated"][:-1]
        return {name: array[~diverged] for name, array in arrays.items()}
