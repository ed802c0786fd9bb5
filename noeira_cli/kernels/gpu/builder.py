"""Shapes a program's operations for a GPU: sums and products that fill it with no atomics, and inlined loops."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import torch

from noeira_cli.kernels.plan.formulas import Apply, Formula, UnsupportedError, read
from noeira_cli.kernels.plan.operations import (
    Builder,
    Combine,
    HostCall,
    Loop,
    Operation,
    Product,
    Reduction,
    identity,
    without_dead,
)
from noeira_cli.kernels.plan.tiles import Tiling, outermost_first
from noeira_cli.kernels.plan.views import Storage, View

_LONG_DEPTH, _PART_DEPTH = 1024, 256
"""A product that is deeper than the first is summed in parts of the second, if it has too few tiles."""
_FEW_TILES = 128
_MOST_NODES = 120


class GpuBuilder(Builder):
    """A long sum is first taken in parts, by several programs. Convolutions are left to cuDNN."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__()
        self.tiling = tiling

    def reduce(self, combine: Combine, source: View, axes: Collection[int], out: View) -> View:
        if not source.count:
            return self.fill(out, identity(combine, out.dtype))
        self._reduce(combine, read(source.expanded(source.shape)).to(out.dtype), out.expanded(source.shape))
        return out

    def _reduce(self, combine: Combine, formula: Formula, out: View) -> None:
        """Reduce over the axes along which `out` is broadcast."""
        whole = Reduction(out, formula, combine)
        axes = [axis for axis, size in enumerate(out.shape) if size > 1 and not out.strides[axis]]
        terms = math.prod(out.shape[axis] for axis in axes)
        if terms <= self.tiling.work // 2:
            return self.add(whole)
        axis = next(each for each in outermost_first(whole, axes) if out.shape[each] > 2 or each == axes[-1])
        size, wanted = out.shape[axis], terms // self.tiling.elements
        parts = max(count for count in range(1, min(size, wanted, self.tiling.elements) + 1) if size % count == 0)
        if parts == 1:
            return self.add(whole)
        shape = [parts if each == axis else 1 if each in axes else n for each, n in enumerate(out.shape)]
        partial = View.temporary(shape, out.dtype)
        pieces = whole.rearranged(lambda view: view.split(axis, parts))
        self.add(replace(pieces, out=partial.split(axis, parts).expanded(pieces.out.shape)))
        self.add(Reduction(replace(out, shape=tuple(shape)), read(partial.expanded(shape)), combine))
        return None

    def product(self, out: View, left: View, right: View) -> None:
        out, left, right = (view.expanded((1, *view.shape)[-3:]) for view in (out, left, right))
        (stack, rows, columns), depth = out.shape, left.shape[2]
        tiles = stack * math.ceil(rows / self.tiling.rows) * math.ceil(columns / self.tiling.columns)
        in_parts = depth > _LONG_DEPTH and tiles < _FEW_TILES
        if out.count * depth > self.tiling.largest_product or (in_parts and depth % _PART_DEPTH):
            touched = [(out, True), (left, False), (right, False)]
            return self.add(HostCall(torch.bmm, (left, right), {"out": out}, [], touched))
        shape = stack, rows, depth, columns
        if 1 not in shape[1:]:  # a tile needs an address for each of its elements
            left, right = (view if all(view.strides[1:]) else self.contiguous(view) for view in (left, right))
        terms = read(left.taking((0, 1, 2, None)).expanded(shape)) * read(right.taking((0, None, 1, 2)).expanded(shape))
        total = out.taking((0, 1, None, 2))
        if 1 in shape[1:]:
            return self._reduce("sum", terms, total.expanded(shape))
        whole = Product(total.expanded(shape), terms, "sum")
        if not in_parts:
            return self.add(whole)
        parts = depth // _PART_DEPTH
        partial = View.temporary((stack, parts, rows, columns), out.dtype)
        pieces = whole.rearranged(lambda view: view.split(2, parts).taking((0, 2, 1, 3, 4)))
        self.add(replace(pieces, out=partial.taking((0, 1, 2, None, 3)).expanded(pieces.out.shape)))
        self.reduce("sum", partial, [1], out.taking((0, None, 1, 2)))
        return None

    def scatter(self, places: View, values: View, adds: bool) -> None:
        """Torch is left those in which two values may have one place, since a tile's stores have no order."""
        if any(size > 1 and not stride for size, stride in zip(places.shape, places.strides, strict=True)):
            raise UnsupportedError
        self.map(places, read(places) + read(values) if adds else read(values))


def inlined(operations: list[Operation]) -> list[Operation]:
    """Put a loop's formula into the loops that read its result, so that the result is never in memory.

    That is done for each loop that has one reader, or that is only a copy or a constant. Before the first matrix
    product, a loop that its readers broadcast is inlined too. Each of their programs then repeats a little work, such
    as a normaliser's scale, which would otherwise take a launch of its own.
    """
    inliner = _Inliner(operations)
    return without_dead([inliner.visit(operation) for operation in operations])


class _Inliner:
    def __init__(self, operations: list[Operation]) -> None:
        self._uses = Counter(use for each in operations for use in {(v.storage, w) for v, w in each.accesses})
        """How many operations read, and how many write, each storage."""
        self._producers: dict[Storage, Loop] = {}
        """The loops whose formulas would still give what they gave."""
        self._late: set[Storage] = set()
        """What depends on a product, or on torch's work other than a draw."""

    def visit(self, operation: Operation) -> Operation:
        late = isinstance(operation, Product) or (isinstance(operation, HostCall) and not operation.only_draws())
        late |= any(view.storage in self._late for view, _ in operation.accesses)
        if isinstance(operation, Loop) and not isinstance(operation, Product):
            reader = operation
            operation = replace(reader, formula=reader.formula.substituted(lambda v: self._value(v, reader, late)))
        for written in (view for view, writes in operation.accesses if writes):
            self._late |= {written.storage} if late else set()
            self._producers = {
                storage: loop
                for storage, loop in self._producers.items()
                if not any(view.overlaps(written) for view, _ in loop.accesses)
            }
        if type(operation) is Loop and not operation.combine and not operation.out.lookups:
            storage = operation.out.storage
            alone = storage.tensor is None and self._uses[storage, True] == 1
            if alone and sum(1 for _ in operation.formula.nodes()) < _MOST_NODES:
                self._producers[storage] = operation
        return operation

    def _value(self, view: View, reader: Loop, late: bool) -> View | Formula:
        """The formula that gives the view's elements if it is to be inlined, or else the view."""
        producer = self._producers.get(view.storage)
        if producer is None or view.elements() is None or view.elements() != producer.out.elements():
            return view
        plain = not isinstance(producer.formula, Apply) and not any(each.lookups for each in producer.operands)
        broadcast = not late and producer.out.count < view.count
        if not (plain or broadcast or self._uses[view.storage, False] == 1):
            return view
        theirs = producer.out.walked()
        order = [theirs.get(axis) for axis in zip(view.shape, view.strides, strict=True)]
        formula = producer.formula.substituted(lambda each: each.taking(order).expanded(view.shape))
        read = [each for operand in formula.views() for each in operand.with_indices()]
        if any(each.overlaps(reader.out) and (each != reader.out or reader.combine) for each in read):
            return view
        return formula
