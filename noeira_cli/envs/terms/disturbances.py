"""What lies between a policy and a real robot: late actions and noisy sensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class ActionDelay(nn.Module):
    """Delays actions by a number of steps, up to `most`, that each episode draws.

    A delay of part of a step blends two actions, in the shares of the step for which each would apply.
    """

    def __init__(self, num_envs: int, width: int, most: float) -> None:
        super().__init__()
        self.queue: Tensor = nn.Buffer(torch.zeros(num_envs, math.ceil(most) + 1, width))
        """The latest actions, newest first."""
        self.lag: Tensor = nn.Buffer(torch.zeros(num_envs))

    def reset(self, mask: Tensor, least: Any, most: Any) -> None:
        """Where `mask` is true, fill the queue with zeros and draw a new delay."""
        self.queue = self.queue.masked_fill(mask[:, None, None], 0)
        self.lag = torch.where(mask, least + (most - least) * torch.rand_like(self.lag), self.lag)

    def latest(self) -> Tensor:
        """The last action that was given."""
        return self.queue[:, 0]

    def forward(self, action: Tensor) -> Tensor:
        self.queue = torch.cat([action[:, None], self.queue[:, :-1]], dim=1)
        ages = torch.arange(self.queue.shape[1], device=action.device)
        shares = (1 - (ages - self.lag[:, None]).abs()).clamp(min=0)
        return (shares[..., None] * self.queue).sum(1)


class SensorNoise(nn.Module):
    """Uniform noise for sensors of these `widths`. It is drawn once a step, however often the task observes."""

    def __init__(self, num_envs: int, widths: Mapping[str, int]) -> None:
        super().__init__()
        self.widths = widths
        self.drawn: Tensor = nn.Buffer(torch.zeros(num_envs, sum(widths.values())))

    def reset(self, mask: Tensor) -> None:
        """Draw afresh where `mask` is true."""
        self.drawn = torch.where(mask[:, None], 2 * torch.rand_like(self.drawn) - 1, self.drawn)

    def advance(self) -> None:
        """Draw for the next step."""
        self.drawn = 2 * torch.rand_like(self.drawn) - 1

    def forward(self) -> dict[str, Tensor]:
        """Each sensor's noise, within ±1."""
        return dict(zip(self.widths, self.drawn.split(list(self.widths.values()), dim=1), strict=True))
