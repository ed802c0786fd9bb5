"""Settings that move with the run's step, evaluated on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from noeira_cli.settings import COSINE, Scheduled, is_schedule


class Schedule(nn.Module):
    """A number, or `[[step, value], ...]`: linear between the points and held outside them.

    After a leading `cosine`, it follows half a cosine from each point to the next. Its numbers are
    buffers, not constants, so runs that differ in them share one compiled kernel.
    """

    steps: Tensor
    values: Tensor

    def __init__(self, setting: Scheduled) -> None:
        super().__init__()
        entries = list(setting) if isinstance(setting, Sequence) else [(0, setting)]
        assert is_schedule(entries)
        self.cosine = entries[0] == COSINE
        steps, values = torch.tensor(entries[self.cosine :], dtype=torch.float64).T.contiguous()
        self.register_buffer("steps", steps.clone(), persistent=False)
        self.register_buffer("values", values.clone(), persistent=False)

    def forward(self, step: Tensor) -> Tensor:
        if len(self.steps) == 1:
            return self.values[0]
        starts, ends = self.steps[:-1], self.steps[1:]  # two points at one step make a jump
        progress = torch.where(step >= ends, 1, (step - starts).clamp(min=0) / (ends - starts).clamp(min=1))
        if self.cosine:
            progress = (1 - torch.cos(math.pi * progress)) / 2
        return self.values[0] + (progress * (self.values[1:] - self.values[:-1])).sum()


class Exploration(Schedule):
    """The schedule of the agent's setting `key`. Its clock is ahead of the run's by `steps_explored`."""

    steps_explored: Tensor

    def __init__(self, setting: Scheduled, key: str) -> None:
        super().__init__(setting)
        self.key = key
        self.register_buffer("steps_explored", torch.zeros((), dtype=torch.int64))

    def forward(self, step: Tensor) -> Tensor:
        return super().forward(step + self.steps_explored if len(self.steps) > 1 else step)
