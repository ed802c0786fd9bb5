"""Fits a job's operations into registers: what is too large for them is done a block at a time, in a loop."""

import math
from dataclasses import dataclass, field

from noeira_cli.kernels.plan.operations import Loop, Product, conflicts
from noeira_cli.kernels.plan.tiles import (
    SMALLEST_SIDE,
    Cuts,
    Job,
    Tiling,
    free_axes,
    outermost_first,
    power_of_two,
    shared_cuts,
)

_WIDEST_OPERAND = 128


@dataclass(eq=False)
class Nest:
    """Operations inside the same loops, if any. `looped` has each one's axes for those, and `blocks` its whole tile."""

    looped: Cuts = field(default_factory=dict)
    blocks: dict[Loop, list[int]] = field(default_factory=dict)


def nests(job: Job, tiling: Tiling) -> list[Nest]:
    """Return the job's work in an order that can run. An operation joins the loops that make its input, if it can."""
    found: list[Nest] = []
    position: dict[object, int] = {}
    for loop, near in conflicts(job.cuts).items():
        assert isinstance(loop, Loop)
        cut = dict(zip(job.cuts[loop], job.blocks, strict=True))
        if near and not isinstance(loop, Product):
            position[loop] = max(position[each.other] for each in near)
            nest = found[position[loop]]
            first, its_axes = next(iter(nest.looped.items()))
            shared = {index: axis for axis, index in shared_cuts(loop, near, nest.looped).items()}
            if its_axes and len(shared) == len(its_axes):
                steps = {shared[index]: nest.blocks[first][axis] for index, axis in enumerate(its_axes)}
                blocks, more = _fitted(loop, cut | steps, tiling)
                if not more:
                    nest.looped[loop], nest.blocks[loop] = tuple(steps), blocks
                    continue
        blocks, looped = _fitted(loop, cut, tiling)
        position[loop] = len(found)
        found.append(Nest({loop: looped}, {loop: blocks}))
    return found


def _fitted(loop: Loop, fixed: dict[int, int], tiling: Tiling) -> tuple[list[int], tuple[int, ...]]:
    """A block for each axis, given those of some. Also returns the other free axes that then need a loop."""
    shape = loop.out.shape
    blocks = [fixed.get(axis, power_of_two(size)) for axis, size in enumerate(shape)]
    if isinstance(loop, Product):
        *stack, rows, depth, columns = range(len(shape))
        blocks[: len(stack)] = [1] * len(stack)
        for axis, other in ((columns, rows), (rows, columns)):
            if axis not in fixed:
                room = tiling.registers // (blocks[other] if other in fixed or other == columns else SMALLEST_SIDE)
                blocks[axis] = max(SMALLEST_SIDE, min(blocks[axis], room, _WIDEST_OPERAND))
        room = tiling.registers // max(blocks[rows], blocks[columns])
        blocks[depth] = max(SMALLEST_SIDE, min(blocks[depth], room, tiling.depth))
    else:
        for axis in outermost_first(loop, (axis for axis in range(len(shape)) if axis not in fixed)):
            while blocks[axis] > 1 and math.prod(blocks) > tiling.registers:
                blocks[axis] //= 2
    return blocks, tuple(axis for axis in free_axes(loop) if axis not in fixed and blocks[axis] < shape[axis])
