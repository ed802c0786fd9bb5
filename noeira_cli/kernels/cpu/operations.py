"""The three kinds of operation that a program is lowered to. Each says which memory it reads and writes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from noeira_cli.kernels.cpu.elementwise import C_TYPES
from noeira_cli.kernels.cpu.views import View

Combine = Literal["sum", "max", "min"]
Access = tuple[View, bool]
"""A view, and whether it is written."""

_COSTLY = ("exp", "log", "tanh", "erf", "sin", "cos", "pow", "sqrt", "mish")
_WORTH_CUTTING = 16
_PLAIN_DRAWS = {torch.ops.aten.rand, torch.ops.aten.randn, torch.ops.aten.randint, torch.ops.aten.randperm}


@dataclass(eq=False)
class Loop:
    """Sets each element of `out` to a C++ `formula` of the operands, `{0}`, `{1}` and so on. All have one shape.

    With `combine`, the value is combined with what `out` holds. So it is a reduction where `out` has the stride 0.
    """

    out: View
    formula: str
    operands: tuple[View, ...]
    combine: Combine | None = None

    def accesses(self) -> Iterator[Access]:
        """Yield all the memory that it touches."""
        yield self.out, True
        for view in (*self.operands, *(lookup.indices for lookup in self.out.lookups)):
            yield from ((each, False) for each in view.with_indices())

    def axes(self) -> list[int]:
        """The axes along which threads can share it, best first: that of a batch's rows, as far as shapes tell."""
        shape = self.out.shape
        free = [axis for axis, size in enumerate(shape) if size > 1 and self.out.strides[axis] and not self.out.lookups]
        return sorted(free, key=lambda axis: (axis == len(shape) - 1 or shape[axis] < _WORTH_CUTTING, -shape[axis]))

    def nanoseconds(self) -> float:
        """A rough cost, on one thread."""
        return self.out.count * (0.6 if any(name in self.formula for name in _COSTLY) else 0.15)

    def rearranged(self, change: Callable[[View], View]) -> "Loop":
        """The same loop, with one change made to the axes of every view."""
        return replace(self, out=change(self.out), operands=tuple(map(change, self.operands)))


@dataclass(eq=False)
class Call:
    """A function of products.cpp, on each matrix of a stack. The views' first axes are two of the stack, then rows."""

    function: Literal["multiply", "pack"]
    out: View
    operands: tuple[View, ...]

    def accesses(self) -> Iterator[Access]:
        """Yield all the memory that it touches."""
        yield self.out, True
        yield from ((view, False) for view in self.operands)

    def axes(self) -> list[int]:
        """The axes along which threads can share it, best first."""
        return sorted((axis for axis in (2, 0, 1) if self.out.shape[axis] > 1), key=lambda axis: -self.out.shape[axis])

    def nanoseconds(self) -> float:
        """A rough cost, on one thread."""
        if self.function == "pack":
            return 0.3 * self.out.count
        return 0.04 * math.prod(self.operands[0].shape) * max(self.out.shape[-1], 16)


@dataclass(eq=False)
class HostCall:
    """An operator that torch runs, called from Python between stages. Its results are copied to `results`.

    In `arguments` and `keywords`, views stand for tensors.
    """

    function: Callable[..., Any]
    arguments: Any
    keywords: Any
    results: list[View | None]
    touched: list[Access]

    def accesses(self) -> Iterator[Access]:
        """Yield all the memory that it touches."""
        yield from self.touched

    def only_draws(self) -> bool:
        """Whether it makes random numbers from nothing but a shape. Such calls come before all stages."""
        plain = getattr(self.function, "overloadpacket", None) in _PLAIN_DRAWS
        return plain and all(view is not None and view.dtype in C_TYPES for view in self.results)


Native = Loop | Call
Operation = Loop | Call | HostCall
