"""`env=none`: what stands in for a task in a run that has only a dataset."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from noeira_cli.envs.task import Task
from noeira_cli.spaces.batches import allocate
from noeira_cli.spaces.parts import groups_in, observation_size


class NoTask(Task):
    """It is given the spaces that the data suggests, and cannot be stepped."""

    playable = False

    def __init__(self, num_envs: int, action_bounds: tuple[Any, Any] | None = None) -> None:
        super().__init__()
        self.num_envs = num_envs
        self.action_bounds: Sequence[Any] | None = action_bounds

    def reset(self, mask: Tensor) -> None:
        """It has no state."""

    def observe(self) -> Any:
        space = self.observation_space
        return allocate(groups_in(space), self.num_envs) or torch.zeros(self.num_envs, observation_size(space))
