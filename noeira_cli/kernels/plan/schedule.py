"""Deals operations into stages for a CPU. Threads meet only between stages.

Within a stage, operations that depend on each other form a fusion. If each needs only the same rows of the others, the
fusion is cut into blocks of rows, and one thread takes a block through all of it while it is in that thread's cache.
An operation goes in the first stage that allows this. Then a fusion moves to the stage that uses it, if it fits there.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from noeira_cli.kernels.plan.operations import Conflict, HostCall, Native, Operation, conflicts

MIN_UNITS = 8
"""Joining a fusion must leave it in at least this many parts, so that as many threads can share it."""
_SMALL_OPERATION, _SMALL_FUSION = 2_000, 10_000
"""In nanoseconds. Work this small is done by one thread, if that saves a stage."""


@dataclass(eq=False)
class Fusion:
    """Operations in program order, each with the axis that is cut. All those axes are cut into `units` equal parts.

    With one unit, the fusion runs whole on one thread, and the axes mean nothing.
    """

    level: int
    axes: dict[Native, int]
    units: int
    nanoseconds: float


Stage = list[Fusion]


def schedule(operations: Sequence[Operation]) -> list[Stage | HostCall]:
    """Return the stages and the calls to torch, in the order in which they run."""
    scheduler = _Scheduler(operations)
    for operation in operations:
        scheduler.place(operation)
    for fusion in sorted(dict.fromkeys(scheduler.fusions.values()), key=lambda fusion: -fusion.level):
        scheduler.delay(fusion)
    stages: dict[int, Stage] = defaultdict(list)
    position = {operation: index for index, operation in enumerate(operations)}
    for fusion in dict.fromkeys(scheduler.fusions.values()):
        fusion.axes = dict(sorted(fusion.axes.items(), key=lambda item: position[item[0]]))
        stages[fusion.level].append(fusion)
    steps: list[tuple[int, Stage | HostCall]] = [(level, call) for call, level in scheduler.host_levels.items()]
    steps += stages.items()
    return [step for _, step in sorted(steps, key=lambda pair: pair[0])]


class _Scheduler:
    """Calls to torch have even levels, and stages have the odd ones between them."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.earlier = conflicts(operations)
        self.later: dict[Operation, list[Conflict]] = defaultdict(list)
        for operation, found in self.earlier.items():
            for own, other, theirs in found:
                self.later[other].append(Conflict(theirs, operation, own))
        self.fusions: dict[Operation, Fusion] = {}
        self.host_levels: dict[HostCall, int] = {}

    def _level(self, operation: Operation) -> int:
        return self.host_levels[operation] if isinstance(operation, HostCall) else self.fusions[operation].level

    def place(self, operation: Operation) -> None:
        """Put an operation at the first level that it can have."""
        level = max((self._level(each.other) for each in self.earlier[operation]), default=0)
        if isinstance(operation, HostCall):
            self.host_levels[operation] = level + level % 2
            return
        axes, shape, cost = operation.axes(), operation.out.shape, operation.nanoseconds()

        def cut_along(axis: int | None, level: int) -> Fusion:
            return Fusion(level, {operation: axis or 0}, 1 if axis is None else shape[axis], cost)

        if level % 2:
            near = [(operation, each) for each in self.earlier[operation] if self._level(each.other) == level]
            for axis in axes:
                if self._fits(fusion := cut_along(axis, level), near, shape[axes[0]]):
                    return self._join(fusion, near)
            others = {self.fusions[each.other] for _, each in near}
            small = all(other.units == 1 or other.nanoseconds < _SMALL_FUSION for other in others)
            if small and (cost < _SMALL_OPERATION or not axes):
                return self._join(cut_along(None, level), near)
        self._join(cut_along(axes[0] if axes else None, level + 1 + level % 2), [])

    def delay(self, fusion: Fusion) -> None:
        """Move a fusion to the first stage that depends on it, if it can join the fusions there."""
        outside = [(own, each) for own in fusion.axes for each in self.later[own] if each.other not in fusion.axes]
        level = min((self._level(each.other) for _, each in outside), default=0)
        near = [(own, each) for own, each in outside if self._level(each.other) == level]
        if level % 2 and self.fusions[next(iter(fusion.axes))] is fusion and self._fits(fusion, near, fusion.units):
            fusion.level = level
            self._join(fusion, near)

    def _fits(self, fusion: Fusion, near: list[tuple[Native, Conflict]], best_units: int) -> bool:
        """Whether the two sides of each conflict would fall to the same thread."""
        others = {self.fusions[each.other] for _, each in near}
        units = math.gcd(fusion.units, *(other.units for other in others))
        if units == 1 or units < min(MIN_UNITS, max(best_units, *(other.units for other in others))):
            return False
        for operation, (own, other, theirs) in near:
            assert not isinstance(other, HostCall)
            period = own.period(fusion.axes[operation])
            if period is None or period != theirs.period(self.fusions[other].axes[other]):
                return False
        return True

    def _join(self, fusion: Fusion, near: list[tuple[Native, Conflict]]) -> None:
        """Merge the fusion with those that it conflicts with. The largest takes in the others."""
        joined = list(dict.fromkeys([fusion, *(self.fusions[each.other] for _, each in near)]))
        largest = max(joined, key=lambda each: len(each.axes))
        for other in joined:
            if other is not largest:
                largest.axes |= other.axes
                largest.units = math.gcd(largest.units, other.units)
                largest.nanoseconds += other.nanoseconds
            if other is fusion or other is not largest:
                self.fusions.update(dict.fromkeys(other.axes, largest))
