"""Deals operations into launches for a GPU, whose programs never wait for each other.

Within a launch, operations that depend on each other form a job. A job is cut along every axis that all its operations
share, such as an ensemble's members, a batch's rows and a layer's columns, and one program takes one tile through all
of them. An operation joins the job that it depends on unless a program would then have too much to do. So a narrow
layer joins its neighbours in blocks of rows, and a wide one, which must be cut by columns too, begins a launch.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from noeira_cli.kernels.plan.operations import Conflict, HostCall, Loop, Operation, Product, Reduction, conflicts

SMALLEST_SIDE = 16
"""Of a tile that tensor cores multiply."""
_PRODUCT_TERMS = 16
"""This many of a product's terms cost as much as one element of a loop."""
_JOB_WORK = 6
"""A program's whole job may be this many times `Tiling.work`."""
_SECTOR, _LARGEST_SIDE = 8, 64
_WIDEST_OPERAND = 128

Cuts = dict[Loop, tuple[int, ...]]
"""Each operation's axes that are cut. The first of each are one axis of the job, and so on."""


@dataclass(frozen=True)
class Tiling:
    """All the numbers that shape a GPU's plan. `make gpu-check` times those of `TILINGS`."""

    work: int = 2**14
    """The most elements of one operation that a program takes so as to save a launch. It decides the plan's kind."""
    few_rows: int = 64
    """Products with no more rows, as in acting, cannot fill a card. If all are such, `work` is four times as much."""
    rows: int = 16
    columns: int = 32
    depth: int = 64
    """A product's tile, and how many of its terms are added at once."""
    elements: int = 1024
    """The size of a tile that has no product."""
    registers: int = 4096
    """The most elements in one value. A program loops over what is larger."""
    programs: int = 512
    """A product's tiles grow while it has more."""
    largest_product: int = 2**28
    """In terms. A larger one goes to cuBLAS."""
    stages: int = 3
    """Triton's `num_stages`: how far a loop's loads run ahead."""
    overlapped: bool = False
    """Whether a launch starts while the one before it ends, which needs Hopper or later."""


TILINGS = {
    "layers": Tiling(),
    "layers, square tiles": Tiling(rows=32, work=2**15),
    "layers, deep tiles": Tiling(depth=128),
    "layers, overlapped": Tiling(overlapped=True),
    "chains": Tiling(work=2**16),
    "rows": Tiling(work=2**20),
}


@dataclass(eq=False)
class Job:
    """Operations in program order. `blocks` is a tile's length along each axis that is cut."""

    level: int
    cuts: Cuts
    blocks: tuple[int, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of tiles along each axis that is cut."""
        return _grid(self.cuts, self.blocks)

    def work(self) -> int:
        """What one program does, in elements."""
        return sum(_work(loop, axes, self.blocks) for loop, axes in self.cuts.items())


Launch = list[Job]


def launches(operations: Sequence[Operation], tiling: Tiling) -> list[Launch | HostCall]:
    """Return the launches and the calls to torch, in the order in which they run.

    Calls have even levels, and launches the odd ones between them.
    """
    rows = [each.out.shape[-3] for each in operations if isinstance(each, Product)]
    if rows and max(rows) <= tiling.few_rows:
        tiling = replace(tiling, work=4 * tiling.work)
    earlier, jobs, levels = conflicts(operations), dict[Operation, Job](), dict[Operation, int]()
    for operation in _most_urgent_first(earlier):
        level = max((levels[each.other] for each in earlier[operation]), default=0)
        if isinstance(operation, Loop):
            near = [each for each in earlier[operation] if levels[each.other] == level]
            job = _joined(operation, near, jobs, tiling) if level % 2 else None
            job = job or _alone(operation, level + 1 + level % 2, tiling)
            jobs.update(dict.fromkeys(job.cuts, job))
            levels[operation] = job.level
        else:
            levels[operation] = level + level % 2
    _delay(earlier, jobs, levels, tiling)
    side_by_side: dict[int, Launch] = defaultdict(list)
    position: dict[Operation, int] = {operation: index for index, operation in enumerate(operations)}
    for job in sorted(dict.fromkeys(jobs.values()), key=lambda job: -job.work()):  # the longest programs start first
        job.cuts = dict(sorted(job.cuts.items(), key=lambda item: position[item[0]]))
        side_by_side[job.level].append(job)
    steps: list[tuple[int, Launch | HostCall]] = [(levels[one], one) for one in operations if isinstance(one, HostCall)]
    steps += side_by_side.items()
    return [step for _, step in sorted(steps, key=lambda pair: pair[0])]


def free_axes(loop: Loop) -> list[int]:
    """The axes along which different indices write different elements."""
    return sorted(loop.out.walked().values())


def shared_cuts(loop: Loop, near: Iterable[Conflict], cuts: Mapping[Loop, tuple[int, ...]]) -> dict[int, int]:
    """For each of the loop's axes along which its conflicts with these operations stay within a tile, that cut."""
    found = {(axis, cut) for axis in free_axes(loop) for cut in range(len(next(iter(cuts.values()))))}
    for own, other, theirs in near:
        if isinstance(other, Loop) and other in cuts:
            shared = own.shared_axes(theirs)
            found = {(axis, cut) for axis, cut in found if shared.get(axis) == cuts[other][cut]}
    return dict(found)


def outermost_first(loop: Loop, axes: Iterable[int]) -> list[int]:
    """The axes, by their strides in the largest of the loop's views."""
    view = max((loop.out, *loop.operands), key=lambda view: math.prod(size for size, _ in view.walked()))
    return sorted(axes, key=lambda axis: (-abs(view.strides[axis]) or -math.inf, axis))


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << (size - 1).bit_length()


def _most_urgent_first(earlier: dict[Operation, list[Conflict]]) -> list[Operation]:
    """An order that can run, by the longest chain that follows each. So a metric never takes a layer's place."""
    height = dict.fromkeys(earlier, 0)
    for operation in reversed(earlier):
        height[operation] += 1000 if isinstance(operation, Reduction | HostCall) else 1
        for each in earlier[operation]:
            height[each.other] = max(height[each.other], height[operation])
    return sorted(earlier, key=lambda operation: -height[operation])


def _alone(loop: Loop, level: int, tiling: Tiling) -> Job:
    cuts = {loop: tuple(free_axes(loop))}
    blocks = _blocks(cuts, tiling)
    assert blocks is not None
    return Job(level, cuts, blocks)


def _joined(loop: Loop, near: list[Conflict], jobs: dict[Operation, Job], tiling: Tiling) -> Job | None:
    """One job of the loop and those that it conflicts with, or None if a program would have too much to do."""
    others = {job: shared_cuts(loop, near, job.cuts) for job in dict.fromkeys(jobs[each.other] for each in near)}
    kept = tuple(axis for axis in free_axes(loop) if all(axis in shared for shared in others.values()))
    cuts = {
        member: tuple(axes[shared[axis]] for axis in kept)
        for job, shared in others.items()
        for member, axes in job.cuts.items()
    } | {loop: kept}
    if (blocks := _blocks(cuts, tiling)) is None:
        return None
    costs = [_work(each, axes, blocks) for each, axes in cuts.items() if not _fully_cut(each, axes, tiling)]
    if max(costs, default=0) > tiling.work or sum(costs) > _JOB_WORK * tiling.work:
        return None
    return Job(next(iter(others)).level, cuts, blocks)


def _delay(
    earlier: dict[Operation, list[Conflict]], jobs: dict[Operation, Job], levels: dict[Operation, int], tiling: Tiling
) -> None:
    """Move a loop that is a job by itself into the one job that needs it next, to keep its result in registers."""
    later: dict[Operation, list[Conflict]] = defaultdict(list)
    for loop in reversed(earlier):
        for own, other, theirs in earlier[loop]:
            later[other].append(Conflict(theirs, loop, own))
        if type(loop) is not Loop or len(jobs[loop].cuts) > 1 or not later[loop]:
            continue
        level = min(levels[each.other] for each in later[loop])
        near = [each for each in later[loop] if levels[each.other] == level]
        if level % 2 and len(waiting := {jobs[each.other] for each in near}) == 1:
            job = _joined(loop, near, jobs, tiling)
            if job is not None and math.prod(job.grid) >= math.prod(waiting.pop().grid):
                jobs.update(dict.fromkeys(job.cuts, job))
                levels[loop] = level


def _fully_cut(loop: Loop, axes: tuple[int, ...], tiling: Tiling) -> bool:
    """Whether its programs would have no less to do in a job of its own."""
    uncut = [axis for axis in free_axes(loop) if axis not in axes]
    if isinstance(loop, Product):
        return all(loop.out.shape[axis] <= _product_block(loop, axis, tiling) for axis in uncut)
    return not uncut


def _work(loop: Loop, axes: tuple[int, ...], blocks: Sequence[int]) -> int:
    tile = dict(enumerate(loop.out.shape)) | dict(zip(axes, blocks, strict=True))
    return math.prod(tile.values()) // (_PRODUCT_TERMS if isinstance(loop, Product) else 1)


def _grid(cuts: Cuts, blocks: Sequence[int]) -> tuple[int, ...]:
    loop, axes = next(iter(cuts.items()))
    return tuple(math.ceil(loop.out.shape[axis] / block) for axis, block in zip(axes, blocks, strict=True))


def _product_block(product: Product, axis: int, tiling: Tiling) -> int:
    wanted = {-3: tiling.rows, -1: tiling.columns}.get(axis - len(product.out.shape))
    return 1 if wanted is None else max(SMALLEST_SIDE, min(wanted, power_of_two(product.out.shape[axis])))


def _blocks(cuts: Cuts, tiling: Tiling) -> tuple[int, ...] | None:
    """A tile's sides. None if one product needs a single matrix of its stack where another needs a block of rows."""
    products = {loop: axes for loop, axes in cuts.items() if isinstance(loop, Product)}
    if not products:
        return _loop_blocks(cuts, tiling)
    wanted = [[_product_block(product, axis, tiling) for axis in axes] for product, axes in products.items()]
    if any(min(sides) == 1 < max(sides) for sides in zip(*wanted, strict=True)):
        return None
    blocks = [max(sides) for sides in zip(*wanted, strict=True)]
    sides = [cut for cut, block in enumerate(blocks) if block > 1]
    while len(sides) == 2 and math.prod(grid := _grid(cuts, blocks)) > tiling.programs:
        if not (growing := [cut for cut in sides if blocks[cut] < _LARGEST_SIDE and grid[cut] > 1]):
            break
        blocks[min(growing, key=blocks.__getitem__)] *= 2
    return tuple(blocks)


def _loop_blocks(cuts: Cuts, tiling: Tiling) -> tuple[int, ...]:
    """Fill the largest loop's tile from its innermost axis outwards. A cut of that axis keeps whole sectors."""
    loop = max(cuts, key=lambda each: each.out.count)
    axes, shape, blocks = cuts[loop], loop.out.shape, [1] * len(cuts[loop])
    order = outermost_first(loop, (axis for axis, size in enumerate(shape) if size > 1))
    for axis in (axis for axis in reversed(order) if axis in axes):
        cut, least = axes.index(axis), _SECTOR if axis == order[-1] else 1
        while blocks[cut] < shape[axis] and (blocks[cut] < least or 2 * _work(loop, axes, blocks) <= tiling.elements):
            blocks[cut] *= 2
    return tuple(blocks)


# Fitting a job into registers: what is too large for them is done a block at a time, in a loop.


@dataclass(eq=False)
class Nest:
    """Operations inside the same loops, if any. `looped` has each one's axes for those, and `blocks` its whole tile."""

    looped: Cuts
    blocks: dict[Loop, list[int]]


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
