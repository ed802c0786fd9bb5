"""A ring buffer of rows, each made from a few consecutive steps of one environment."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import Tensor, nn

from noeira_cli.replay.base import Layout, Replay, Transitions
from noeira_cli.spaces.batches import GroupBuffers, allocate, each

Span = Annotated[int, Interval(ge=1, le=1000)]


class Ring(Replay):
    """Holds the newest `capacity` rows. The cursor and size stay on the device.

    A row's columns lie side by side in `rows`, as float32. A column of grouped observations, whose entry in
    `widths` is a tuple of leading axes, lies in `group_rows` instead, with each group in its own dtype.
    """

    rows: Tensor
    added: Tensor
    window: Tensor

    def __init__(self, layout: Layout, span: int, widths: Sequence[int | tuple[int, ...]], capacity: int) -> None:
        super().__init__()
        self.capacity, self.span = capacity, span
        self.widths = [0 if isinstance(width, tuple) else width for width in widths]
        self._grouped = {position: axes for position, axes in enumerate(widths) if isinstance(axes, tuple)}
        flat_size = 0 if layout.groups else layout.observation_size
        self._fields = [flat_size, layout.action_size, 1, flat_size, 1, 1, 1]
        # Left uninitialised, so that memory is only touched as it fills. Rows that must not be kept
        # are written to one spare row at the end, which keeps every shape fixed.
        self.register_buffer("rows", torch.empty(capacity + 1, sum(self.widths)), persistent=False)
        self.group_rows = nn.ModuleList(
            GroupBuffers(allocate(layout.groups, capacity + 1, *axes, make=torch.empty), persistent=False)
            for axes in self._grouped.values()
        )
        for stored in self._storage():
            stored[0] = 0
        self.register_buffer("added", torch.zeros((), dtype=torch.int64))
        self.register_buffer("window", torch.zeros(layout.copies, span - 1, sum(self._fields)))
        grouped_fields = ("obs", "next_obs") if layout.groups else ()
        self.group_windows = nn.ModuleDict(
            {field: GroupBuffers(allocate(layout.groups, layout.copies, span - 1)) for field in grouped_fields}
        )

    def slide(self, new: Transitions) -> Transitions:
        """Append a step, and return each environment's last `span` steps, oldest first: [copies, span, ...].

        `valid` is true for the steps that follow on from the oldest within its episode.
        """
        flat = [field.reshape(len(field), -1).float() for field in new if isinstance(field, Tensor)]
        recent = Transitions(*self._shift(self.window, torch.cat(flat, dim=1)).split(self._fields, dim=2))
        groups = {field: each(self._shift, window, getattr(new, field)) for field, window in self.group_windows.items()}
        broken = 1 - recent.valid
        return recent._replace(valid=(recent.done + broken).cumsum(1) - recent.done == 0, **groups)

    def _shift(self, window: Tensor, newest: Tensor) -> Tensor:
        if self.span == 1:
            return newest[:, None]
        steps = torch.cat([window, newest[:, None]], dim=1)
        window.copy_(steps[:, 1:])
        return steps

    def write(self, columns: list[Any], keep: Tensor) -> Tensor:
        """Store a row for each environment where `keep` is true. Returns the index of each row written."""
        index = torch.where(keep, (self.added + keep.cumsum(0) - 1) % self.capacity, self.capacity)
        self.rows[index] = torch.cat([part.flatten(1).float() for part in columns if isinstance(part, Tensor)], dim=1)
        for position, stored in zip(self._grouped, self.group_rows, strict=True):
            each(lambda rows, new: rows.index_put_((index,), new), stored, columns[position])
        self.added += keep.sum()
        return index

    def columns(self, index: Tensor) -> list[Any]:
        """The columns of the rows at `index`."""
        columns = list(self.rows[index].split(self.widths, dim=1))
        for position, stored in zip(self._grouped, self.group_rows, strict=True):
            columns[position] = each(lambda rows: rows[index], stored)
        return columns

    def draw(self, count: int) -> Tensor:
        """Sample `count` indices of stored rows, uniformly and with replacement."""
        # A bound given to randint would be frozen into a traced kernel.
        return torch.randint(2**62, (count,), device=self.rows.device) % self.added.clamp(1, self.capacity)

    def end_episodes(self) -> None:
        self.window[:, -1:, -2] = 1

    def _storage(self) -> list[Tensor]:
        return [self.rows, *self.group_rows.buffers()]

    def saved_tensors(self) -> list[Tensor]:
        count = min(int(self.added), self.capacity)
        return [stored[:count] for stored in self._storage()]

    def trial_values(self) -> list[tuple[Tensor, Tensor]]:
        """Made-up rows, on which a generated kernel is tried: each tensor, and what to copy into it."""
        count = min(self.capacity, 256)
        heads = [stored[:count] for stored in self._storage()]
        rows = [(head, torch.rand(head.shape, device=head.device)) for head in heads]
        return [*rows, (self.added, torch.full_like(self.added, count))]

    def untouched_bytes(self) -> int:
        return sum(stored.nbytes for stored in self._storage())

    def clear(self) -> None:
        for tensor in (self.added, self.window, *self.group_windows.buffers()):
            tensor.zero_()
