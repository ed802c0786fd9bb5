"""Keeps the transitions of an evaluation's episodes, for `eval record=`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from noeira_cli.envs.env import Env, Step
from noeira_cli.replay.demonstrations import MASKS, Arrays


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
