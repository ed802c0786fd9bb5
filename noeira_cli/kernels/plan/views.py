"""Where a tensor's elements lie in memory. Every shape and stride is known when a kernel is compiled."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

Axes = list[tuple[int, int]]
"""The size and the stride of each axis."""
_LINE, _GAP = 64, 320
"""The gap keeps arrays whose size is a power of two from competing for the same sets of a cache."""


@dataclass(eq=False)
class Storage:
    """A block of memory: that of one of the kernel's own tensors, or a temporary if `tensor` is None."""

    bytes: int
    tensor: Tensor | None = None


POSITIONS = Storage(0)
"""It takes no memory: each of its elements is its own position."""


class Lookup(NamedTuple):
    """An axis that is addressed through a tensor of indices."""

    indices: "View"
    size: int
    stride: int


@dataclass(frozen=True)
class View:
    """A strided view, in elements. Each of the `lookups` adds an index times a stride to an element's position."""

    storage: Storage
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    lookups: tuple[Lookup, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor, storage: Storage) -> "View":
        """The view that has this tensor's layout in `storage`."""
        return cls(storage, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def temporary(cls, shape: Sequence[int], dtype: torch.dtype) -> "View":
        """A contiguous view of a new storage."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(Storage(math.prod(shape) * dtype.itemsize), dtype, tuple(shape), strides)

    @classmethod
    def counting(cls, shape: Sequence[int], axis: int) -> "View":
        """A view whose elements are their own index along `axis`."""
        return cls(POSITIONS, torch.int64, tuple(shape), tuple(int(each == axis) for each in range(len(shape))))

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def with_indices(self) -> Iterator["View"]:
        """Yield this view, and those that its lookups read."""
        yield self
        for lookup in self.lookups:
            yield from lookup.indices.with_indices()

    def rearranged(self, change: Callable[[Axes], Iterable[tuple[int, int]]]) -> "View":
        """Apply `change` to the axes, and to those of the lookups' indices."""
        axes = list(change(list(zip(self.shape, self.strides, strict=True))))
        return replace(
            self,
            shape=tuple(size for size, _ in axes),
            strides=tuple(stride for _, stride in axes),
            lookups=tuple(lookup._replace(indices=lookup.indices.rearranged(change)) for lookup in self.lookups),
        )

    def expanded(self, shape: Sequence[int]) -> "View":
        """Broadcast to `shape`. An axis of size 1 gets the stride 0, so that equal views compare equal."""

        def change(axes: Axes) -> Axes:
            padded = [(1, 0)] * (len(shape) - len(axes)) + axes
            return [(size, stride if own > 1 else 0) for size, (own, stride) in zip(shape, padded, strict=True)]

        return self.rearranged(change)

    def taking(self, order: Iterable[int | None]) -> "View":
        """Keep these axes, in this order. None stands for a new axis of size 1."""
        chosen = list(order)
        return self.rearranged(lambda axes: [(1, 0) if axis is None else axes[axis] for axis in chosen])

    def split(self, axis: int, parts: int) -> "View":
        """Make two axes of one: `parts` equal parts, and the position within a part."""

        def change(axes: Axes) -> Axes:
            size, stride = axes[axis]
            return [*axes[:axis], (parts, stride * (size // parts)), (size // parts, stride), *axes[axis + 1 :]]

        return self.rearranged(change)

    def narrowed(self, axis: int, start: int, length: int) -> "View":
        """Keep `length` elements of an axis, from `start`."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def overlaps(self, other: "View") -> bool:
        """Whether the two may share an element."""
        if self.storage is not other.storage:
            return False
        (first, end), (other_first, other_end) = self._span(), other._span()
        return first < other_end and other_first < end

    def _span(self) -> tuple[int, int]:
        axes = [*zip(self.shape, self.strides, strict=True), *((each.size, each.stride) for each in self.lookups)]
        reaches = [(size - 1) * stride for size, stride in axes]
        first = self.offset + sum(reach for reach in reaches if reach < 0)
        end = self.offset + sum(reach for reach in reaches if reach > 0) + 1
        return first * self.dtype.itemsize, end * self.dtype.itemsize

    def period(self, axis: int) -> int | None:
        """The bytes after which the index along `axis` repeats, if an element's address alone tells that index.

        Cut two views with one period at the same fractions of their axes, and no element falls in different parts.
        """
        stride = self.strides[axis]
        if stride <= 0 or self.lookups or min(self.strides) < 0:
            return None
        period = stride * self.shape[axis]
        others = (pair for index, pair in enumerate(zip(self.shape, self.strides, strict=True)) if index != axis)
        reach = self.offset % period + sum((size - 1) * (step % period) for size, step in others)
        return period * self.dtype.itemsize if reach < stride else None

    def walked(self) -> dict[tuple[int, int], int]:
        """The axes along which its position changes, by their size and stride."""
        axes = zip(self.shape, self.strides, strict=True)
        return {(size, stride): axis for axis, (size, stride) in enumerate(axes) if size > 1 and stride}

    def elements(self) -> Hashable | None:
        """What is equal for two views of the same elements, whatever their order of axes and their broadcasting.

        None if it looks up indices, or has two axes that cannot be told apart.
        """
        walked = self.walked()
        moving = sum(size > 1 and stride != 0 for size, stride in zip(self.shape, self.strides, strict=True))
        if self.lookups or len(walked) < moving:
            return None
        return self.storage, self.dtype, self.offset, frozenset(walked)

    def shared_axes(self, other: "View") -> dict[int, int]:
        """Its axes that the other has too: an element that is in both views has one index along such a pair.

        One of the two must hold no element twice, as a view that is written does not.
        """
        if self.elements() is not None and self.elements() == other.elements():
            theirs = other.walked()
            return {axis: theirs[key] for key, axis in self.walked().items()}
        own, periods = self._periods(), other._periods()
        return {axis: periods[key] for key, axis in own.items() if key in periods}

    def _periods(self) -> dict[tuple[int, int], int]:
        """Its axes, by their size and `period`. A lookup counts as an axis that may have any index."""
        sizes, strides = ([getattr(each, name) for each in self.lookups] for name in ("size", "stride"))
        whole = replace(self, shape=(*self.shape, *sizes), strides=(*self.strides, *strides), lookups=())
        periods = ((size, whole.period(axis), axis) for (size, _), axis in self.walked().items())
        return {(size, period): axis for size, period, axis in periods if period is not None}


def place(uses: Sequence[Sequence[Storage]]) -> tuple[dict[Storage, int], int]:
    """Return each temporary's offset in one block, and its bytes. One reuses the place of an equal one that is done."""
    last_use = {storage: time for time, used in enumerate(uses) for storage in used}
    free: dict[int, list[int]] = defaultdict(list)
    offsets: dict[Storage, int] = {}
    end = 0
    for time, used in enumerate(uses):
        for storage in itertools.filterfalse(offsets.__contains__, used):
            if not free[storage.bytes]:
                free[storage.bytes].append(end)
                end += -(-storage.bytes // _LINE) * _LINE + _GAP
            offsets[storage] = free[storage.bytes].pop()
        for storage in dict.fromkeys(used):
            if last_use[storage] == time:
                free[storage.bytes].append(offsets[storage])
    return offsets, end
