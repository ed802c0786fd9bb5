"""Settings that move with the run's step, evaluated on the device."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from noeira_cli.ranges import Scheduled


class Schedule(nn.Module):
    """A number, or `[[step, value], ...]`: linear between the points and held outside them.

    Its numbers are buffers, not constants, so runs that differ in them share one compiled kernel.
    """

    steps: Tensor
    values: Tensor

    def __init__(self, setting: Scheduled) -> None:
        super().__init__()
        points = list(setting) if isinstance(setting, Sequence) else [(0, setting)]
        assert points and all(a[0] < b[0] for a, b in pairwise(points))
        steps, values = torch.tensor(points, dtype=torch.float64).T.contiguous()
        self.register_buffer("steps", steps.clone(), persistent=False)
        self.register_buffer("values", values.clone(), persistent=False)

    def forward(self, step: Tensor) -> Tensor:
        if len(self.steps) == 1:
            return self.values[0]
        progress = ((step - self.steps[:-1]) / (self.steps[1:] - self.steps[:-1])).clamp(0, 1)
        return self.values[0] + (progress * (self.values[1:] - self.values[:-1])).sum()
