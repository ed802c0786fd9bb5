"""Links each of a replay's rows to the one before it, so that runs of steps are sampled with no row stored twice."""

from typing import NamedTuple

import torch
from torch import Tensor

from noeira_cli.replay.base import ExperienceStore


class Windows(NamedTuple):
    """A `Batch` of one environment's consecutive transitions, [B, steps, ...]. They go on from one episode to the next.

    For transitions of n steps, there are n − 1 more than the layout's `window`, to cover the last one's span.
    """

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    discount: Tensor
    weight: Tensor
    """0 for a step from before the replay's oldest."""
    starts: Tensor
    """Whether the step does not follow on from the one before."""


class Links(ExperienceStore):
    """It has an entry for each row of a ring. Rows are numbered in the order in which they were written."""

    previous: Tensor
    """The number of the same environment's row before this one, or -1."""
    starts: Tensor
    written: Tensor
    newest: Tensor
    starting: Tensor
    """Whether each step that has no row yet began an episode. The last is the step to come."""

    def __init__(self, copies: int, capacity: int, span: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.register_buffer("previous", torch.zeros(capacity + 1, dtype=torch.int64), persistent=False)
        self.register_buffer("starts", torch.zeros(capacity + 1, dtype=torch.bool), persistent=False)
        self.register_buffer("written", torch.zeros((), dtype=torch.int64))
        self.register_buffer("newest", torch.full((copies,), -1))
        self.register_buffer("starting", torch.ones(copies, span, dtype=torch.bool))

    def add(self, index: Tensor, ended: Tensor) -> None:
        """Link the rows that the ring has just written, at `index`. `ended` is true where no step follows this one."""
        kept = index < self.capacity
        self.previous[index], self.starts[index] = self.newest, self.starting[:, 0]
        self.newest.copy_(torch.where(kept, self.written + kept.cumsum(0) - 1, self.newest))
        self.written += kept.sum()
        self.starting.copy_(torch.cat([self.starting[:, 1:], ended[:, None]], dim=1))

    def leading_to(self, index: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor]:
        """The windows that end at the rows `index`, [B, steps]: their rows, which of those exist, and their starts."""
        oldest = (self.written - self.capacity).clamp(min=0)
        rows, exists = [index], [index >= 0]
        for _ in range(steps - 1):
            number = self.previous[rows[0]]
            exists.insert(0, exists[0] & (number >= oldest))
            rows.insert(0, torch.where(exists[0], number % self.capacity, index))
        window, follows = torch.stack(rows, dim=1), torch.stack([exists[0], *exists[:-1]], dim=1)
        return window, torch.stack(exists, dim=1), self.starts[window] | ~follows

    def close(self) -> None:
        """Once all is stored: put the environments' last rows before their first, so each row is in as many windows."""
        previous = self.previous[: int(self.written)]
        previous[previous < 0] = self.newest[self.newest >= 0]

    def end_episodes(self) -> None:
        """Take each environment's next step as the first of an episode."""
        self.starting[:, -1] = True

    def saved_tensors(self) -> list[Tensor]:
        count = min(int(self.written), self.capacity)
        return [self.previous[:count], self.starts[:count]]

    def clear(self) -> None:
        self.written.zero_()
        self.newest.fill_(-1)
        self.starting.fill_(True)
