"""The operations that a program is lowered to, and the builder that collects them.

Each says which memory it reads and writes, and so which others must keep their order with it.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, fx

from noeira_cli.kernels.plan.formulas import DTYPES, Apply, Formula, Number, read
from noeira_cli.kernels.plan.views import Storage, View

Combine = Literal["sum", "max", "min"]
Access = tuple[View, bool]
"""A view, and whether it is written."""

_COSTLY = {"exp", "expm1", "log", "log1p", "tanh", "erf", "pow", "sqrt", "mish", "mish_backward"}
_COSTLY |= {"sin", "asin", "asinh", "cos", "acos", "cosh"}
_WORTH_CUTTING = 16
_PLAIN_DRAWS = {torch.ops.aten.rand, torch.ops.aten.randn, torch.ops.aten.randint, torch.ops.aten.randperm}


class MistracedError(RuntimeError):
    """An operator's real result is not what tracing predicted."""


class Native(ABC):
    """An operation that is written as generated code."""

    out: View
    operands: tuple[View, ...]
    """The views that it reads."""

    @functools.cached_property
    def accesses(self) -> list[Access]:
        """All the memory that it touches."""
        inputs = (*self.operands, *(lookup.indices for lookup in self.out.lookups))
        return [(self.out, True), *((each, False) for view in inputs for each in view.with_indices())]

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

    def __post_init__(self) -> None:
        self.operands = self.formula.views()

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
    accesses: list[Access]

    def bound(self, tensor: Callable[[View], Tensor]) -> Callable[[], Any]:
        """The call with its real arguments, given a way to get each view's tensor."""
        given = self.arguments, self.keywords
        arguments, keywords = fx.node.map_aggregate(given, lambda one: tensor(one) if isinstance(one, View) else one)
        return functools.partial(self.function, *arguments, **keywords)

    def checked(self, results: Any) -> Iterator[tuple[View, Tensor]]:
        """Yield each result with the view that it belongs in, which has its shape and dtype but maybe other strides."""
        for view, result in zip(self.results, leaves(results), strict=False):
            if view is None:
                continue
            traced = view.shape, view.dtype
            real = (tuple(result.shape), result.dtype) if isinstance(result, Tensor) else None
            if real != traced and (view.count or (real is not None and result.numel())):
                raise MistracedError(
                    f"{self.function} returns {real}, where torch's tracing predicts {traced}, "
                    "so it cannot be compiled. Use trainer.compile=false."
                )
            if view.count:
                yield view, result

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
        found[operation] = [
            Conflict(view, other, theirs)
            for view, writing in operation.accesses
            for other, theirs in writes[view.storage] + (reads[view.storage] if writing else [])
            if view.overlaps(theirs)
        ]
        for view, writing in operation.accesses:
            (writes if writing else reads)[view.storage].append((operation, view))
    return found


def without_dead(operations: list[Operation]) -> list[Operation]:
    """Leave out the operations whose results are never used."""
    needed, kept = set[Storage](), []
    for operation in reversed(operations):
        written = (view.storage for view, writes in operation.accesses if writes)
        if isinstance(operation, HostCall) or any(each.tensor is not None or each in needed for each in written):
            needed.update(view.storage for view, _ in operation.accesses)
            kept.append(operation)
    return kept[::-1]


def leaves(value: Any) -> list[Any]:
    """An operator's arguments or results, out of their lists."""
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list | tuple) else [value]


class Builder(ABC):
    """Collects a program's operations. Each back end has its own way to lay out reductions and matrix products.

    Its methods append to `operations`. One that raises UnsupportedError leaves the operator to torch.
    """

    rules: ClassVar[dict[str, Callable[..., None]]] = {}
    """Like those of rules.py, for the operators that only this back end generates."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self._copies: dict[tuple[View, str], View] = {}
        """Copies in another layout, by their source and that layout. Each serves until its source changes."""

    def add(self, operation: Operation) -> None:
        """Append an operation, and forget the copies of what it writes."""
        self.operations.append(operation)
        for written in (view for view, writes in operation.accesses if writes):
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
