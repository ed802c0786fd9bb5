"""A ring of rows, each made from a few consecutive steps of one environment."""

from typing import Annotated

import torch
from torch import Tensor

from noeira_cli.ranges import Range
from noeira_cli.replay.base import Layout, Replay, Transitions

Span = Annotated[int, Range(1, 1000, open_high=False)]


class Ring(Replay):
    """The newest `capacity` rows. The cursor and size stay on the device."""

    rows: Tensor
    added: Tensor
    window: Tensor

    def __init__(self, layout: Layout, span: int, widths: list[int], capacity: int) -> None:
        super().__init__()
        self.capacity, self.span, self.widths = capacity, span, widths
        self._fields = [layout.observation_size, layout.action_size, 1, layout.observation_size, 1, 1, 1]
        # Left uninitialised, so that memory is only touched as it fills. Rows that must not be kept
        # are written to one spare row at the end, which keeps every shape fixed.
        rows = torch.empty(capacity + 1, sum(widths))
        rows[0] = 0
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("added", torch.zeros((), dtype=torch.int64))
        self.register_buffer("window", torch.zeros(layout.copies, span - 1, sum(self._fields)))

    def slide(self, new: Transitions) -> Transitions:
        """Each environment's last `span` steps, oldest first: every field is [copies, span, width].

        `valid` is true for the steps that follow on from the oldest within its episode.
        """
        steps = _joined(new)[:, None]
        if self.span > 1:
            steps = torch.cat([self.window, steps], dim=1)
            self.window.copy_(steps[:, 1:])
        recent = Transitions(*steps.split(self._fields, dim=2))
        broken = 1 - recent.valid
        return recent._replace(valid=(recent.done + broken).cumsum(1) - recent.done == 0)

    def write(self, columns: list[Tensor], keep: Tensor) -> Tensor:
        """Store a row for each environment where `keep` is true. Returns where each went."""
        index = torch.where(keep, (self.added + keep.cumsum(0) - 1) % self.capacity, self.capacity)
        self.rows[index] = torch.cat([column.flatten(1).float() for column in columns], dim=1)
        self.added += keep.sum()
        return index

    def draw(self, count: int) -> Tensor:
        """Indices of stored rows: uniform, with replacement."""
        # A bound given to randint would be frozen into a traced kernel.
        return torch.randint(2**62, (count,), device=self.rows.device) % self.added.clamp(1, self.capacity)

    def end_episodes(self) -> None:
        """What comes next does not follow on from what came before."""
        self.window[:, -1:, -2] = 1

    def bulk(self) -> list[Tensor]:
        return [self.rows[: min(int(self.added), self.capacity)]]

    def clear(self) -> None:
        self.added.zero_()
        self.window.zero_()


def _joined(new: Transitions) -> Tensor:
    return torch.cat([field.reshape(len(field), -1).float() for field in new], dim=1)
