"""Puts a loop's formula into the loops that read its result, so that the result is never in memory."""

from collections import Counter
from dataclasses import replace

from noeira_cli.kernels.plan.formulas import Apply, Formula
from noeira_cli.kernels.plan.operations import HostCall, Loop, Operation, Product, without_dead
from noeira_cli.kernels.plan.views import Storage, View

_MOST_NODES = 120


def inlined(operations: list[Operation]) -> list[Operation]:
    """Inline each loop that has one reader, or that is only a copy or a constant.

    Before the first matrix product, a loop that its readers broadcast is inlined too. Each of their programs then
    repeats a little work, such as a normaliser's scale, which would otherwise take a launch of its own.
    """
    inliner = _Inliner(operations)
    return without_dead([inliner.visit(operation) for operation in operations])


class _Inliner:
    def __init__(self, operations: list[Operation]) -> None:
        self._uses = Counter(use for each in operations for use in {(v.storage, w) for v, w in each.accesses()})
        """How many operations read, and how many write, each storage."""
        self._producers: dict[Storage, Loop] = {}
        """The loops whose formulas would still give what they gave."""
        self._late: set[Storage] = set()
        """What depends on a product, or on torch's work other than a draw."""

    def visit(self, operation: Operation) -> Operation:
        late = isinstance(operation, Product) or (isinstance(operation, HostCall) and not operation.only_draws())
        late |= any(view.storage in self._late for view, _ in operation.accesses())
        if isinstance(operation, Loop) and not isinstance(operation, Product):
            reader = operation
            operation = replace(reader, formula=reader.formula.substituted(lambda v: self._value(v, reader, late)))
        for written in (view for view, writes in operation.accesses() if writes):
            self._late |= {written.storage} if late else set()
            self._producers = {
                storage: loop
                for storage, loop in self._producers.items()
                if not any(view.overlaps(written) for view, _ in loop.accesses())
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
