"""Deals operations into stages for a CPU. Threads meet only between stages.

Within a stage, operations that depend on each other form a group. If each needs only the same rows of the others, the
group is cut into blocks of rows, and one thread takes a block through all of it while it is in that thread's cache.
An operation goes in the first stage that allows this. Then a group moves to the stage that uses it, if it fits there.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from noeira_cli.kernels.plan.operations import Conflict, HostCall, Native, Operation, conflicts

MIN_UNITS = 8
"""Joining a group must leave it in at least this many parts, so that as many threads can share it."""
_SMALL_OPERATION, _SMALL_GROUP = 2_000, 10_000
"""In nanoseconds. Work this small is done by one thread, if that saves a stage."""


@dataclass(eq=False)
class Group:
    """Operations in program order, each with the axis that is cut. All those axes are cut into `units` equal parts.

    With one unit, the group runs whole on one thread, and the axes mean nothing.
    """

    level: int
    axes: dict[Native, int] = field(default_factory=dict)
    units: int = 1
    nanoseconds: float = 0


Stage = list[Group]


def schedule(operations: Sequence[Operation]) -> list[Stage | HostCall]:
    """Return the stages and the calls to torch, in the order in which they run."""
    scheduler = _Scheduler(operations)
    for operation in operations:
        scheduler.place(operation)
    for group in sorted(dict.fromkeys(scheduler.groups.values()), key=lambda group: -group.level):
        scheduler.delay(group)
    ordered: dict[int, list[Stage | HostCall]] = defaultdict(list)
    stages: dict[int, Stage] = defaultdict(list)
    position = {operation: index for index, operation in enumerate(operations)}
    for group in dict.fromkeys(scheduler.groups.values()):
        group.axes = dict(sorted(group.axes.items(), key=lambda item: position[item[0]]))
        stages[group.level].append(group)
    for call, level in scheduler.host_levels.items():
        ordered[level].append(call)
    for level, stage in stages.items():
        ordered[level].append(stage)
    return [step for level in sorted(ordered) for step in ordered[level]]


class _Scheduler:
    """Calls to torch have even levels, and stages have the odd ones between them."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.earlier = conflicts(operations)
        self.later: dict[Operation, list[Conflict]] = defaultdict(list)
        for operation, found in self.earlier.items():
            for own, other, theirs in found:
                self.later[other].append(Conflict(theirs, operation, own))
        self.groups: dict[Operation, Group] = {}
        self.host_levels: dict[HostCall, int] = {}

    def _level(self, operation: Operation) -> int:
        return self.host_levels[operation] if isinstance(operation, HostCall) else self.groups[operation].level

    def place(self, operation: Operation) -> None:
        """Put an operation at the first level that it can have."""
        level = max((self._level(each.other) for each in self.earlier[operation]), default=0)
        if isinstance(operation, HostCall):
            self.host_levels[operation] = level + level % 2
            return
        axes, shape, cost = operation.axes(), operation.out.shape, operation.nanoseconds()

        def cut_along(axis: int | None, level: int) -> Group:
            return Group(level, {operation: axis or 0}, 1 if axis is None else shape[axis], cost)

        if level % 2:
            near = [(operation, each) for each in self.earlier[operation] if self._level(each.other) == level]
            for axis in axes:
                if self._fits(group := cut_along(axis, level), near, shape[axes[0]]):
                    return self._join(group, near)
            others = {self.groups[each.other] for _, each in near}
            small = all(other.units == 1 or other.nanoseconds < _SMALL_GROUP for other in others)
            if small and (cost < _SMALL_OPERATION or not axes):
                return self._join(cut_along(None, level), near)
        self._join(cut_along(axes[0] if axes else None, level + 1 + level % 2), [])

    def delay(self, group: Group) -> None:
        """Move a group to the first stage that depends on it, if it can join the groups there."""
        outside = [(own, each) for own in group.axes for each in self.later[own] if each.other not in group.axes]
        level = min((self._level(each.other) for _, each in outside), default=0)
        near = [(own, each) for own, each in outside if self._level(each.other) == level]
        if level % 2 and self.groups[next(iter(group.axes))] is group and self._fits(group, near, group.units):
            group.level = level
            self._join(group, near)

    def _fits(self, group: Group, near: list[tuple[Native, Conflict]], best_units: int) -> bool:
        """Whether the two sides of each conflict would fall to the same thread."""
        others = {self.groups[each.other] for _, each in near}
        units = math.gcd(group.units, *(other.units for other in others))
        if units == 1 or units < min(MIN_UNITS, max(best_units, *(other.units for other in others))):
            return False
        for operation, (own, other, theirs) in near:
            assert not isinstance(other, HostCall)
            period = own.period(group.axes[operation])
            if period is None or period != theirs.period(self.groups[other].axes[other]):
                return False
        return True

    def _join(self, group: Group, near: list[tuple[Native, Conflict]]) -> None:
        """Merge the group with those that it conflicts with. The largest takes in the others."""
        joined = list(dict.fromkeys([group, *(self.groups[each.other] for _, each in near)]))
        largest = max(joined, key=lambda each: len(each.axes))
        for other in joined:
            if other is not largest:
                largest.axes |= other.axes
                largest.units = math.gcd(largest.units, other.units)
                largest.nanoseconds += other.nanoseconds
            if other is group or other is not largest:
                self.groups.update(dict.fromkeys(other.axes, largest))
