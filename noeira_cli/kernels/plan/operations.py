"""The kinds of operation that a program is lowered to. Each says which memory it reads and writes."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch

from noeira_cli.kernels.plan.formulas import DTYPES, Apply, Formula
from noeira_cli.kernels.plan.views import Storage, View

Combine = Literal["sum", "max", "min"]
Access = tuple[View, bool]
"""A view, and whether it is written."""

_COSTLY = {"exp", "expm1", "log", "log1p", "tanh", "erf", "pow", "sqrt", "mish", "mish_backward"}
_COSTLY |= {"sin", "asin", "asinh", "cos", "acos", "cosh"}
_WORTH_CUTTING = 16
_PLAIN_DRAWS = {torch.ops.aten.rand, torch.ops.aten.randn, torch.ops.aten.randint, torch.ops.aten.randperm}


class Native(ABC):
    """An operation that is written as generated code."""

    out: View

    @property
    @abstractmethod
    def operands(self) -> tuple[View, ...]:
        """The views that it reads."""

    def accesses(self) -> Iterator[Access]:
        """Yield all the memory that it touches."""
        yield self.out, True
        for view in (*self.operands, *(lookup.indices for lookup in self.out.lookups)):
            yield from ((each, False) for each in view.with_indices())

    @abstractmethod
    def axes(self) -> list[int]:
        """The axes along which it can be shared out, best first."""

    @abstractmethod
    def nanoseconds(self) -> float:
        """A rough cost, on one thread of a CPU."""


@dataclass(eq=False)
class Loop(Native):
    """Sets each element of `out` to the `formula`, whose views all have the shape of `out`.

    With `combine`, the value is combined with what `out` holds. So it is a reduction where `out` has the stride 0.
    """

    out: View
    formula: Formula
    combine: Combine | None = None

    @functools.cached_property
    def operands(self) -> tuple[View, ...]:
        return self.formula.views()

    def axes(self) -> list[int]:
        """That of a batch's rows comes first, as far as shapes tell."""
        shape = self.out.shape
        free = [axis for axis, size in enumerate(shape) if size > 1 and self.out.strides[axis] and not self.out.lookups]
        return sorted(free, key=lambda axis: (axis == len(shape) - 1 or shape[axis] < _WORTH_CUTTING, -shape[axis]))

    def nanoseconds(self) -> float:
        costly = any(isinstance(node, Apply) and node.function in _COSTLY for node in self.formula.nodes())
        return self.out.count * (0.6 if costly else 0.15)

    def rearranged(self, change: Callable[[View], View]) -> Self:
        """The same loop, with one change made to the axes of every view."""
        return replace(self, out=change(self.out), formula=self.formula.substituted(change))


class Reduction(Loop):
    """A loop that combines its values with each other alone, whatever `out` held."""


class Product(Reduction):
    """The sum of one view times another. Its last three axes are a matrix product's rows, depth and columns."""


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
        return plain and all(view is not None and view.dtype in DTYPES for view in self.results)


Operation = Native | HostCall


class Conflict(NamedTuple):
    """Two operations touch the same memory, and at least one writes it. So they must keep their order."""

    own: View
    other: Operation
    theirs: View


def conflicts(operations: Iterable[Operation]) -> dict[Operation, list[Conflict]]:
    """Each operation's conflicts with those before it."""
    reads: dict[Storage, list[tuple[Operation, View]]] = defaultdict(list)
    writes: dict[Storage, list[tuple[Operation, View]]] = defaultdict(list)
    found = {}
    for operation in operations:
        accesses = list(operation.accesses())
        found[operation] = [
            Conflict(view, other, theirs)
            for view, writing in accesses
            for other, theirs in writes[view.storage] + (reads[view.storage] if writing else [])
            if view.overlaps(theirs)
        ]
        for view, writing in accesses:
            (writes if writing else reads)[view.storage].append((operation, view))
    return found


def without_dead(operations: list[Operation]) -> list[Operation]:
    """Leave out the operations whose results are never used."""
    needed, kept = set[Storage](), []
    for operation in reversed(operations):
        written = (view.storage for view, writes in operation.accesses() if writes)
        if isinstance(operation, HostCall) or any(each.tensor is not None or each in needed for each in written):
            needed.update(view.storage for view, _ in operation.accesses())
            kept.append(operation)
    return kept[::-1]


def leaves(value: Any) -> list[Any]:
    """An operator's arguments or results, out of their lists."""
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list | tuple) else [value]
