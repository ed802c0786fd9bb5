"""Lays out a program's reductions and matrix products so that threads can share them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch

from noeira_cli.kernels.cpu.target import Target
from noeira_cli.kernels.plan.builder import Builder, identity
from noeira_cli.kernels.plan.formulas import read
from noeira_cli.kernels.plan.operations import Combine, Native
from noeira_cli.kernels.plan.views import View

PART_ROWS = 32
"""A sum over a batch is first taken over parts of this many rows, by whichever thread has them in its cache."""
_LONG_PART_ROWS, _LONG_BATCH = 128, 2048
_SMALL_SUM, _SMALL_RESULT = 4096, 4096
_LONG_SUM = 2048
"""A float32 sum of more terms than this is kept in float64."""
_WORTH_PACKING_ROWS, _NEAR_ROWS = 128, 256
"""A matrix is read where it lies if few rows multiply it, or if its own rows are this few floats apart."""


@dataclass(eq=False)
class Call(Native):
    """A function of products.cpp, on each matrix of a stack. The views' first axes are two of the stack, then rows."""

    function: Literal["multiply", "pack"]
    out: View
    matrices: tuple[View, ...]

    @property
    def operands(self) -> tuple[View, ...]:
        return self.matrices

    def axes(self) -> list[int]:
        return sorted((axis for axis in (2, 0, 1) if self.out.shape[axis] > 1), key=lambda axis: -self.out.shape[axis])

    def nanoseconds(self) -> float:
        if self.function == "pack":
            return 0.3 * self.out.count
        return 0.04 * math.prod(self.operands[0].shape) * max(self.out.shape[-1], 16)


class CpuBuilder(Builder):
    """It fixes the order of every sum, and packs weights for the processor's vectors."""

    convolves = True

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def reduce(self, combine: Combine, source: View, axes: Collection[int], out: View) -> View:
        rows = max(axes, key=lambda axis: source.shape[axis] * (axis < len(source.shape) - 1), default=0)
        if axes and source.count >= _SMALL_SUM and (rows < len(source.shape) - 1 or out.count == 1):
            parts = _parts(source.shape[rows])
            if parts > 1:
                partial = View.temporary([parts if axis == rows else n for axis, n in enumerate(out.shape)], out.dtype)
                self._accumulate(combine, source.split(rows, parts), partial.split(rows, parts))
                source = partial
        return self._accumulate(combine, source, out)

    def _accumulate(self, combine: Combine, source: View, out: View) -> View:
        if combine == "sum" and out.dtype == torch.float32 and source.count > _LONG_SUM * out.count:
            return self.copy(out, self._accumulate(combine, source, View.temporary(out.shape, torch.float64)))
        self.fill(out, identity(combine, out.dtype))
        self.map(out.expanded(source.shape), read(source), combine)
        return out

    def product(self, out: View, left: View, right: View) -> None:
        out, left, right = (view.expanded((1, 1, *view.shape)[-3:]) for view in (out, left, right))
        stack, rows, columns = out.shape
        depth = left.shape[2]
        parts = _parts(depth)
        if parts > 1 and rows * columns <= _SMALL_RESULT and left.strides[1] < left.strides[2]:
            # A small layer's weight gradient: the depth is the batch, so it is summed in parts too.
            partial = View.temporary((stack, parts, rows, columns), out.dtype)
            self._multiply(partial, left.split(2, parts).taking((0, 2, 1, 3)), right.split(1, parts))
            self._accumulate("sum", partial, out.taking((0, None, 1, 2)))
        else:
            self._multiply(*(view.taking((0, None, 1, 2)) for view in (out, left, right)))

    def _multiply(self, out: View, left: View, right: View) -> None:
        width, columns = self.target.panel, right.shape[3]
        panels = math.ceil(columns / width)
        in_place = right.strides[3] == 1 and columns % self.target.lanes == 0
        if in_place and (panels == 1 or out.shape[2] < _WORTH_PACKING_ROWS or right.strides[2] <= _NEAR_ROWS):
            right = right.rearranged(lambda axes: [*axes[:3], (panels, width), (min(width, columns), 1)])
        else:
            right = self._pack(right, panels, min(width, math.ceil(columns / self.target.lanes) * self.target.lanes))
        shared_by_rows = right.rearranged(lambda axes: [*axes[:2], (out.shape[2], 0), *axes[2:]])
        self.add(Call("multiply", out, (left, shared_by_rows)))

    def _pack(self, matrix: View, panels: int, width: int) -> View:
        """A copy in panels of `width` columns, which the product reads in order."""
        if (matrix, "packed") not in self._copies:
            shape = (*matrix.shape[:2], panels, matrix.shape[2], width)
            copy = View.temporary(shape, matrix.dtype).taking((0, 1, 3, 2, 4))
            self.add(Call("pack", copy, (matrix,)))
            self._copies[matrix, "packed"] = copy
        return self._copies[matrix, "packed"]


def _parts(rows: int) -> int:
    size = _LONG_PART_ROWS if rows >= _LONG_BATCH and rows % _LONG_PART_ROWS == 0 else PART_ROWS
    return rows // size if rows % size == 0 else 1
