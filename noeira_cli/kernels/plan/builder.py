"""Collects a program's operations. Each back end has its own way to lay out reductions and matrix products."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import torch

from noeira_cli.kernels.plan.formulas import Formula, Number, read
from noeira_cli.kernels.plan.operations import Combine, Loop, Native, Operation
from noeira_cli.kernels.plan.views import View


class Builder(ABC):
    """Its methods append to `operations`. One that raises UnsupportedError leaves the operator to torch."""

    convolves: bool
    """Whether small convolutions are made of patches and a product."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self._copies: dict[tuple[View, str], View] = {}
        """Copies in another layout, by their source and that layout. Each serves until its source changes."""

    def add(self, operation: Operation) -> None:
        """Append an operation, and forget the copies of what it writes."""
        self.operations.append(operation)
        for written in (view for view, writes in operation.accesses() if writes):
            self._copies = {key: copy for key, copy in self._copies.items() if not key[0].overlaps(written)}

    def undo(self, kept: int) -> None:
        """Take back all but the first `kept` operations."""
        undone = {operation.out.storage for operation in self.operations[kept:] if isinstance(operation, Native)}
        self._copies = {key: copy for key, copy in self._copies.items() if copy.storage not in undone}
        del self.operations[kept:]

    def map(self, out: View, formula: Formula, combine: Combine | None = None) -> View:
        """Set each element of `out` to the formula, with its views broadcast to it. Returns `out`."""
        if out.count:
            whole = out.expanded(out.shape)
            spread = formula.substituted(lambda operand: self._unaliased(operand, whole).expanded(out.shape))
            self.add(Loop(whole, spread.to(out.dtype), combine))
        return out

    def _unaliased(self, operand: View, out: View) -> View:
        """The operand, or a copy of it if writing `out` could change an element before it is read."""
        if any(view.overlaps(out) for view in operand.with_indices()) and operand.expanded(out.shape) != out:
            return self.copy(View.temporary(operand.shape, operand.dtype), operand)
        return operand

    def copy(self, out: View, source: View) -> View:
        """Copy, with broadcasting and conversion."""
        return self.map(out, read(source))

    def contiguous(self, view: View) -> View:
        """The view itself if it is contiguous, or else a copy that must only be read."""
        copy = View.temporary(view.shape, view.dtype)
        if view.strides == copy.strides and not view.lookups:
            return view
        if (view, "contiguous") not in self._copies:
            self.copy(copy, view)
            self._copies[view, "contiguous"] = copy
        return self._copies[view, "contiguous"]

    def fill(self, out: View, value: float) -> View:
        """Set every element to one number."""
        return self.map(out, Number(value, out.dtype))

    @abstractmethod
    def reduce(self, combine: Combine, source: View, axes: Collection[int], out: View) -> View:
        """Reduce `source` over `axes` into `out`, which has the size 1 there. Returns `out`."""

    @abstractmethod
    def product(self, out: View, left: View, right: View) -> None:
        """Multiply float32 matrices, or stacks of them."""

    def scatter(self, places: View, values: View, adds: bool) -> None:
        """Put the values in the places that a view looks up, or add them there. Of two for one place, the last wins."""
        self.map(places, read(values), "sum" if adds else None)


def identity(combine: Combine, dtype: torch.dtype) -> float:
    """The value that a reduction starts from."""
    if combine == "sum":
        return 0
    limits: Sequence[float]
    if dtype == torch.bool:
        limits = False, True
    else:
        limits = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return limits[combine == "min"]
