"""A schedule of exploration, which a run that starts from another's weights takes up where that one left off."""

from typing import Any

import torch
from torch import Tensor

from noeira_cli.networks.schedule import Schedule
from noeira_cli.ranges import Scheduled


class Exploration(Schedule):
    """The schedule of the agent's setting `key`. Its clock is ahead of the run's by `steps_explored`."""

    steps_explored: Tensor

    def __init__(self, setting: Scheduled, key: str) -> None:
        super().__init__(setting)
        self.key = key
        self.register_buffer("steps_explored", torch.zeros((), dtype=torch.int64))

    def forward(self, step: Tensor) -> Tensor:
        return super().forward(step + self.steps_explored if len(self.steps) > 1 else step)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        state.setdefault(f"{prefix}steps_explored", torch.zeros((), dtype=torch.int64))  # older checkpoints lack it
        super()._load_from_state_dict(state, prefix, *arguments)
