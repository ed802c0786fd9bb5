"""A ring of transitions, sampled uniformly."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from noeira_cli.ranges import Count


class Batch(NamedTuple):
    """Transitions. `next_obs` is the true successor, from before any reset."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor


class UniformReplay(nn.Module):
    """The newest `capacity` transitions, one to a row. The cursor and size stay on the device."""

    rows: Tensor
    added: Tensor

    def __init__(self, observation_size: int, action_size: int, capacity: Count = 1_000_000) -> None:
        super().__init__()
        self.capacity = capacity
        self._widths = [observation_size, action_size, 1, observation_size, 1]
        # Left uninitialised, so that memory is only touched as it fills. Transitions that must not
        # be kept are written to one spare row at the end, which keeps every shape fixed.
        rows = torch.empty(capacity + 1, sum(self._widths))
        rows[0] = 0
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("added", torch.zeros((), dtype=torch.int64))

    def add(self, batch: Batch, keep: Tensor) -> None:
        """Store the transitions where `keep` is true: at most `capacity` in one call."""
        rows = torch.cat([field.reshape(len(keep), -1).float() for field in batch], dim=1)
        index = (self.added + keep.cumsum(0) - 1) % self.capacity
        self.rows[torch.where(keep, index, self.capacity)] = rows
        self.added += keep.sum()

    def sample(self, batch_size: int) -> Batch:
        """Draw with replacement from what is stored."""
        # A bound given to randint would be frozen into a traced kernel.
        draws = torch.randint(2**62, (batch_size,), device=self.rows.device)
        rows = self.rows[draws % self.added.clamp(1, self.capacity)]
        obs, action, reward, next_obs, terminated = rows.split(self._widths, dim=1)
        return Batch(obs, action, reward[:, 0], next_obs, terminated[:, 0])

    def filled(self) -> Tensor:
        """A view of the rows in use, for checkpoints. It reads the device."""
        return self.rows[: min(int(self.added), self.capacity)]

    def clear(self) -> None:
        """Forget everything."""
        self.added.zero_()
