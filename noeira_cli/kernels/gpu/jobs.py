"""Writes what one program does for its tile of a job. A tile that one operation makes reaches the next in registers."""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import torch

from noeira_cli.kernels.gpu.expressions import Code, Statement, Value, type_name
from noeira_cli.kernels.plan.formulas import Apply, Number, Read
from noeira_cli.kernels.plan.operations import Loop, Product, Reduction, identity
from noeira_cli.kernels.plan.tiles import Job, Tiling, nests
from noeira_cli.kernels.plan.views import POSITIONS, Storage, View

Pointer = tuple[Storage, torch.dtype]
_FOLDS = {
    "sum": "{0} + {1}",
    "max": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "min": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
}


class Range(NamedTuple):
    """The `block` indices from `start` of an axis. Those from `size` on are padding."""

    size: int
    block: int
    start: str = "0"


class _Held(NamedTuple):
    """A view's tile in a variable, with the view's stride along each of the variable's dimensions."""

    view: View
    name: str
    strides: list[int]


class JobWriter(Code):
    """`block` holds the statements of the program whose number within the job is `program`.

    Each of `pointers` names a parameter of the launch. `precision` is that of Triton's products.
    """

    def __init__(self, job: Job, tiling: Tiling, pointers: dict[Pointer, str], precision: str) -> None:
        super().__init__()
        self._pointers, self._precision = pointers, precision
        self._held: dict[Hashable, _Held] = {}
        self._ranges: list[Range] = []
        """For each axis of the operation that is being written."""
        self.largest_tile = 1
        grid = job.grid
        starts = [
            self.define(f"program // {math.prod(grid[cut + 1 :])} % {count} * {block}").name if count > 1 else "0"
            for cut, (count, block) in enumerate(zip(grid, job.blocks, strict=True))
        ]
        for nest in nests(job, tiling):
            first, axes = next(iter(nest.looped.items()))
            with self._loops((first.out.shape[axis], nest.blocks[first][axis]) for axis in axes) as turns:
                for loop, looped in nest.looped.items():
                    start = dict(zip((*job.cuts[loop], *looped), (*starts, *turns), strict=True))
                    sides = enumerate(zip(loop.out.shape, nest.blocks[loop], strict=True))
                    self._ranges = [Range(size, block, start.get(axis, "0")) for axis, (size, block) in sides]
                    self._write(loop)

    @contextlib.contextmanager
    def _loops(self, bounds: Iterable[tuple[int, int]]) -> Iterator[list[str]]:
        """Loop over each size in steps of its block. What is first held inside is forgotten at the end."""
        with contextlib.ExitStack() as stack:
            before, turns = dict(self._held), [stack.enter_context(self.loop(*bound)) for bound in bounds]
            yield turns
        if turns:
            self._held = {tile: held for tile, held in self._held.items() if before.get(tile) is held}

    def _write(self, loop: Loop) -> None:
        if isinstance(loop, Product):
            value = self._product(loop)
        else:
            self.largest_tile = max(self.largest_tile, math.prod(each.block for each in self._ranges))
            value = self._reduction(loop) if isinstance(loop, Reduction) else self.value(loop.formula, self._element)
        out = loop.out
        address, mask, axes = self._address(out)
        stored = self.define("{}.to(tl.uint8)", value) if out.dtype == torch.bool else value
        text = f"tl.store({address}, {stored.along(axes)}{f', {mask}' if mask else ''})"
        self.block.append(Statement(text, stores=out, tile=self._tile(out)))
        self._held = {tile: held for tile, held in self._held.items() if not held.view.overlaps(out)}
        self._hold(out, value)

    # Tiles in registers.

    def _tile(self, view: View) -> Hashable | None:
        """What is equal for two views if this program has the same elements of both."""
        if (elements := view.elements()) is None:
            return None
        return elements, frozenset((key, self._ranges[axis]) for key, axis in view.walked().items())

    def _hold(self, view: View, value: Value) -> None:
        if (tile := self._tile(view)) is not None:
            self._held[tile] = _Held(view, value.name, [view.strides[axis] for axis in value.axes])

    def _element(self, view: View) -> Value:
        if view.storage is POSITIONS:
            return self.define(f"tl.cast({{}} + {view.offset}, tl.int64)", self._position(view)[0])
        if (held := self._held.get(self._tile(view))) is None:
            self._hold(view, value := self._load(view))
            return value
        by_stride = {stride: axis for (_, stride), axis in view.walked().items()}
        axes = [by_stride[stride] for stride in held.strides]
        if axes == sorted(axes):
            return Value(held.name, tuple(axes))
        return self.define(f"tl.permute({held.name}, {tuple(map(axes.index, sorted(axes)))})", axes=sorted(axes))

    # Tiles in memory.

    def _index(self, axis: int) -> Value:
        _, block, start = self._ranges[axis]
        if block == 1:
            return self.define(f"tl.cast({start}, tl.int32)")
        return self.define(f"{start} + tl.arange(0, {block})".removeprefix("0 + "), axes=[axis])

    def _within(self, axes: Iterable[int]) -> list[Value]:
        """For each of the axes that has padding, which of its indices are real."""
        ragged = (axis for axis in axes if self._ranges[axis].size % self._ranges[axis].block)
        return [self.define(f"{{}} < {self._ranges[axis].size}", self._index(axis)) for axis in ragged]

    def _joined(self, symbol: str, values: list[Value]) -> Value:
        return functools.reduce(lambda a, b: self.define(f"{{}} {symbol} {{}}", a, b), values)

    def _position(self, view: View) -> tuple[Value, list[Value]]:
        """Each element's distance from the view's offset, and the conditions under which it may be touched."""
        index = "{}.to(tl.int64)" if view.storage.bytes // view.dtype.itemsize >= 2**31 else "{}"
        moving = [axis for axis, stride in enumerate(view.strides) if stride and view.shape[axis] > 1]
        terms = [
            self.define(f"{index} * {view.strides[axis]}".removesuffix(" * 1"), self._index(axis)) for axis in moving
        ]
        allowed = []
        for indices, size, stride in view.lookups:
            found = self.define("{}.to(tl.int64)", self._element(indices))
            allowed.append(self.define(f"({{0}} >= {-size}) & ({{0}} < {size})", found))
            padding = [self.define("~{}", real) for real in self._within(found.axes)]
            excused = self._joined("|", [allowed[-1], *padding]).name
            self.block.append(Statement(f'tl.device_assert({excused}, "An index is out of range.")'))
            terms.append(self.define(f"tl.where({{0}} < 0, {{0}} + {size}, {{0}}) * {stride}", found))
        position = self._joined("+", terms) if terms else Value("0")
        return position, self._within(position.axes) + allowed

    def _address(self, view: View) -> tuple[str, str, tuple[int, ...]]:
        """The text of a tile's pointers and of its mask, which may be empty, and their axes."""
        pointer = self._pointers.setdefault((view.storage, view.dtype), f"p{len(self._pointers)}")
        position, conditions = self._position(view)
        mask = self._joined("&", conditions).along(position.axes) if conditions else ""
        address = " + ".join(each for each in (pointer, str(view.offset), position.name) if each != "0")
        return address, mask, position.axes

    def _load(self, view: View) -> Value:
        address, mask, axes = self._address(view)
        name, truth = self.variable(), " != 0" if view.dtype == torch.bool else ""
        self.block.append(Statement(f"{name} = tl.load({address}{f', {mask}, 0' if mask else ''}){truth}", loads=view))
        return Value(name, axes)

    # Sums.

    @contextlib.contextmanager
    def _over(self, axes: list[int]) -> Iterator[None]:
        """Loop over those of the axes that are longer than their blocks."""
        long = [axis for axis in axes if self._ranges[axis].block < self._ranges[axis].size]
        for axis in (axis for axis, each in enumerate(self._ranges) if axis not in long and each.size > 1):
            self._index(axis)
        with self._loops(self._ranges[axis][:2] for axis in long) as turns:
            for axis, turn in zip(long, turns, strict=True):
                self._ranges[axis] = self._ranges[axis]._replace(start=turn)
            yield

    def _product(self, product: Product) -> Value:
        assert isinstance(product.formula, Apply)
        rows, depth, columns = range(len(self._ranges))[-3:]
        total, shape = self.variable(), (self._ranges[rows].block, self._ranges[columns].block)
        self.largest_tile = max(self.largest_tile, math.prod(shape))
        self.block.append(Statement(f"{total} = tl.full({shape}, 0, tl.float32)"))
        with self._over([depth]):  # from memory, where padding loads as 0
            left, right = (self._load(each.view).name for each in product.formula.arguments if isinstance(each, Read))
            text = f'{total} = tl.dot({left}, {right}, {total}, input_precision="{self._precision}")'
            self.block.append(Statement(text))
        return Value(total, (rows, columns))

    def _reduction(self, loop: Reduction) -> Value:
        dtype, ranges = loop.out.dtype, self._ranges
        combine = "max" if dtype == torch.bool and loop.combine == "sum" else loop.combine
        assert combine is not None
        wide = dtype if dtype.itemsize >= 4 else torch.int32
        start = Number(identity(combine, dtype), wide)
        reduced = [axis for axis, each in enumerate(ranges) if each.size > 1 and not loop.out.strides[axis]]
        total = Value(self.variable(), tuple(axis for axis, each in enumerate(ranges) if each.block > 1))
        self.block.append(Statement(f"{total.name} = {self.number(start, [ranges[a].block for a in total.axes])}"))
        with self._over(reduced):
            value = self.value(loop.formula.to(wide), self._element)
            for real in self._within(reduced):
                value = self.define("tl.where({}, {}, {})", real, value, self.define(self.number(start)))
            combined = _FOLDS[combine].format(total.name, value.along(total.axes))
            self.block.append(Statement(f"{total.name} = {combined}"))
        for axis in (axis for axis in reversed(reduced) if axis in total.axes):
            dimension, rest = total.axes.index(axis), [each for each in total.axes if each != axis]
            folded = self.define(f"tl.{combine}({{}}, {dimension})", total, axes=rest)
            if combine != "sum" and dtype.is_floating_point:  # Triton's own skip NaN
                lost = self.define(f"tl.sum(tl.where({{0}} != {{0}}, {{0}}, 0), {dimension})", total, axes=rest)
                folded = self.define("tl.where({0} != {0}, {0}, {1})", lost, folded)
            total = folded
        if dtype == wide:
            return total
        return self.define("{} != 0" if dtype == torch.bool else f"{{}}.to({type_name(dtype)})", total)
