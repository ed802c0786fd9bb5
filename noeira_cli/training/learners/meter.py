"""Adds up an agent's metrics on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from noeira_cli.errors import RunError


class Meter(nn.Module):
    """Holds each metric's sum and count, and the first step at which it was not finite."""

    sums: Tensor
    counts: Tensor
    first_bad_step: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = names
        self.register_buffer("sums", torch.zeros(len(names), dtype=torch.float64))
        self.register_buffer("counts", torch.zeros(len(names), dtype=torch.int64))
        self.register_buffer("first_bad_step", torch.full((len(names),), -1), persistent=False)

    def add(self, logged: dict[str, Tensor], step: Tensor) -> None:
        """Add the values in `logged` to the sums. Keys that are not in `names` are ignored."""
        zero, one = step.new_zeros(()), step.new_ones(())
        values = torch.stack([logged.get(name, zero).detach().float() for name in self.names])
        self.sums += values
        self.counts += torch.stack([one if name in logged else zero for name in self.names])
        fresh = ~values.isfinite() & (self.first_bad_step < 0)
        self.first_bad_step.copy_(torch.where(fresh, step, self.first_bad_step))

    def take_means(self) -> dict[str, float]:
        """Return each metric's mean since the last call, and reset the sums. It reads the device."""
        entries = zip(self.names, self.sums.tolist(), self.counts.tolist(), strict=True)
        self.sums.zero_()
        self.counts.zero_()
        return {name: total / count for name, total, count in entries if count}

    def check_finite(self) -> None:
        """Raise if a value was not finite. It reads the device."""
        steps = self.first_bad_step.tolist()
        first = min((step for step in steps if step >= 0), default=None)
        if first is not None:
            names = ", ".join(name for name, step in zip(self.names, steps, strict=True) if step == first)
            raise RunError(f"{names} became non-finite at step {first}. Try a lower learning rate or smaller rewards.")
