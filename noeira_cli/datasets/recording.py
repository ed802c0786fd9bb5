"""`eval record=`: gathers episodes, and saves them as a dataset."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noeira_cli.datasets import files, minari_sets
from noeira_cli.datasets.files import MASKS, Arrays
from noeira_cli.envs.env import Env, Step
from noeira_cli.errors import RunError, UsageError
from noeira_cli.system.files import MINARI, user_path, writable


def check_target(given: str) -> str:
    """Return where `record=given` writes, or raise if it cannot."""
    if given.startswith(MINARI):
        minari_sets.refuse_unless_new(given.removeprefix(MINARI))
        return given
    if not given.lower().endswith(".npz"):
        raise UsageError(f"record={given} must end in .npz, or be {MINARI}ID.")
    return str(writable("record", user_path(given)))


def _named_parts(name: str, obs: Any) -> dict[str, Tensor]:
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
        fields = _named_parts("obs", obs) | _named_parts("next_obs", step.final_obs)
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

    def save(self, target: str, algorithm: str) -> int:
        """Write the transitions to what `check_target` gave, and return their number."""
        arrays, spaces = self.arrays(), (self.env.observation_space, self.env.action_space)
        try:
            if target.startswith(MINARI):
                minari_sets.write(target.removeprefix(MINARI), arrays, *spaces, algorithm)
            else:
                files.write(Path(target), arrays)
        except OSError as error:
            raise RunError(f"{target} could not be written ({error.strerror}).") from None
        return len(arrays["reward"])
