"""Recency-weighted replay, from WarpSAC (2026)."""

import torch
from torch import Tensor

from noeira_cli.replay.base import Layout
from noeira_cli.replay.ring import Span
from noeira_cli.replay.uniform import UniformReplay
from noeira_cli.settings import Count, Rate


class RecencyReplay(UniformReplay):
    """Draws a transition in proportion to max(`floor`, 1 - age / `horizon`). Its age counts the rows added since."""

    horizon: Tensor

    def __init__(
        self,
        layout: Layout,
        capacity: Count = 1_000_000,
        n_step: Span = 1,
        horizon: Count = 80_000,
        floor: Rate = 0.1,
    ) -> None:
        super().__init__(layout, capacity, n_step)
        self.floor = floor
        # A buffer, so that runs of different lengths share one compiled kernel.
        self.register_buffer("horizon", torch.tensor(horizon, dtype=torch.float64), persistent=False)

    def draw(self, count: int) -> Tensor:
        """Invert the weights' integral: a rectangle of height `floor` over all ages, plus a ramp over the newest."""
        stored, ramp = self.added.clamp(1, self.capacity), (1 - self.floor) * self.horizon
        on_ramp, rectangle = ramp.minimum(stored), self.floor * stored.double()
        area = rectangle + on_ramp * (ramp - on_ramp / 2) / self.horizon
        drawn = area * torch.rand(count, dtype=torch.float64, device=self.rows.device)
        recent = ramp - (ramp.square() - 2 * self.horizon * (drawn - rectangle)).clamp(min=0).sqrt()
        age = torch.where(drawn < rectangle, drawn / self.floor, recent).long().minimum(stored - 1)
        return (self.added.clamp(min=1) - 1 - age) % self.capacity
