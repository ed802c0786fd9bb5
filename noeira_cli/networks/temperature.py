"""The weight of the entropy bonus in soft actor-critics."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from noeira_cli.networks import replicas
from noeira_cli.networks.optim import Adam
from noeira_cli.settings import Scheduled
from noeira_cli.settings.schedule import Schedule


class Temperature(nn.Module):
    """α: tuned towards a target entropy, or on a schedule."""

    def __init__(
        self,
        alpha: Scheduled | Literal["auto"],
        initial: float,
        lr: Scheduled,
        target_entropy: float,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        super().__init__()
        self.schedule = None if alpha == "auto" else Schedule(alpha)
        self.lr, self.target_entropy = Schedule(lr), target_entropy
        self.log_alpha = nn.Parameter(torch.tensor(math.log(initial)))
        self.adam = Adam([self.log_alpha], betas)

    def forward(self, step: Tensor) -> Tensor:
        return self.log_alpha.detach().exp() if self.schedule is None else self.schedule(step).float()

    def tune(self, entropy: Tensor, step: Tensor) -> None:
        """Take one step towards the target entropy, unless α follows a schedule."""
        if self.schedule is None:
            gradient = self.gradient(replicas.mean(entropy) - self.target_entropy)
            self.adam.step([self.log_alpha], [gradient], self.lr(step))

    def gradient(self, excess_entropy: Tensor) -> Tensor:
        """The gradient, in log α, of the loss log α · (entropy − target)."""
        return excess_entropy
