"""Lays out a program's reductions, matrix products and convolutions for this processor's threads and vectors."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from noeira_cli.kernels.plan.formulas import UnsupportedError, read
from noeira_cli.kernels.plan.operations import Builder, Combine, Native, identity
from noeira_cli.kernels.plan.views import View

PART_ROWS = 32
"""A sum over a batch is first taken over parts of this many rows, by whichever thread has them in its cache."""
_LONG_PART_ROWS, _LONG_BATCH = 128, 2048
_SMALL_SUM, _SMALL_RESULT = 4096, 4096
_LONG_SUM = 2048
"""A float32 sum of more terms than this is kept in float64."""
_WORTH_PACKING_ROWS, _NEAR_ROWS = 128, 256
"""A matrix is read where it lies if few rows multiply it, or if its own rows are this few floats apart."""
MOST_PATCH_VALUES = 16_384
"""For one image."""
_CHANNELS_LAST = (0, 2, 3, 1)
_AVX512 = ("-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma", "-mprefer-vector-width=512")


class Target(NamedTuple):
    """The vector instructions that code is built for: the same ones as torch uses on this processor.

    `lanes` floats fill a register. A product keeps 6 rows of `vectors` registers of sums.
    """

    lanes: int
    vectors: int
    flags: tuple[str, ...] = ()


def this_processor() -> Target:
    """Any processor but these two kinds gets 128-bit vectors, which compilers use unasked."""
    targets = {"AVX512": Target(16, 4, _AVX512), "AVX2": Target(8, 2, ("-mavx2", "-mfma"))}
    return targets.get(torch.backends.cpu.get_cpu_capability(), Target(4, 2))


@dataclass(eq=False)
class Call(Native):
    """A function of products.cpp, on each matrix of a stack. The views' first axes are two of the stack, then rows."""

    function: Literal["multiply", "pack"]
    out: View
    operands: tuple[View, ...]

    def axes(self) -> list[int]:
        return sorted((axis for axis in (2, 0, 1) if self.out.shape[axis] > 1), key=lambda axis: -self.out.shape[axis])

    def nanoseconds(self) -> float:
        if self.function == "pack":
            return 0.3 * self.out.count
        return 0.04 * math.prod(self.operands[0].shape) * max(self.out.shape[-1], 16)


# A small 2-D convolution is a copy of the image's patches and one matrix product. So a thread takes its block of images
# through the whole network. A large one is left to torch, whose own code needs no copy of the patches.


def _convolution(builder: Builder, out: View, image: View, weight: View, bias: View | None, *settings: Any) -> None:
    """`aten.convolution`."""
    patches = _matrix(builder, _windows(image, weight, out, *settings))
    rows = View.temporary(out.taking(_CHANNELS_LAST).shape, out.dtype)
    builder.product(_flat(rows, 3), patches, _matrix(builder, weight.taking(_CHANNELS_LAST), 1).taking((1, 0)))
    if bias is None:
        builder.copy(out.taking(_CHANNELS_LAST), rows)
    else:
        builder.map(out.taking(_CHANNELS_LAST), read(rows) + read(bias))


def _convolution_backward(
    builder: Builder, outs: Sequence[Any], gradient: View, image: View, weight: View, _: Any, *settings: Any
) -> None:
    """`aten.convolution_backward`: the gradients of the image, the weight and the bias, where they are wanted."""
    *geometry, (of_image, of_weight, of_bias) = settings
    windows, kernels = _windows(image, weight, gradient, *geometry), weight.taking(_CHANNELS_LAST)
    rows = _matrix(builder, gradient.taking(_CHANNELS_LAST))
    if of_image:
        patches, places = View.temporary(windows.shape, image.dtype), _windows(outs[0], weight, gradient, *geometry)
        builder.product(_flat(patches, 3), rows, _matrix(builder, kernels, 1))
        builder.fill(outs[0], 0)
        for row, column in itertools.product(*map(range, weight.shape[2:])):  # windows overlap, but not at one tap
            place, values = (view.narrowed(3, row, 1).narrowed(4, column, 1) for view in (places, patches))
            builder.map(place, read(place) + read(values))
    if of_weight:
        wanted = outs[1].taking((2, 3, 1, 0))
        total = View.temporary(wanted.shape, weight.dtype)
        builder.product(_flat(total, 3), _matrix(builder, windows).taking((1, 0)), rows)
        builder.copy(wanted, total)
    if of_bias:
        builder.reduce("sum", rows, [0], outs[2].taking((None, 0)))


def _windows(
    image: View,
    weight: View,
    out: View,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Any,
    groups: int,
) -> View:
    """The image as [B, output rows, output columns, kernel rows, kernel columns, channels]."""
    plain = len(image.shape) == 4 and not (any(padding) or transposed) and groups == max(dilation) == 1
    if not plain or image.dtype != torch.float32 or not out.count * image.count:
        raise UnsupportedError
    batch, channel, row, column = image.strides
    shape = (image.shape[0], *out.shape[2:], *weight.shape[2:], image.shape[1])
    windows = replace(image, shape=shape, strides=(batch, row * stride[0], column * stride[-1], row, column, channel))
    if windows.count > MOST_PATCH_VALUES * shape[0]:
        raise UnsupportedError
    return windows


def _matrix(builder: Builder, view: View, row_axes: int = 3) -> View:
    """The view's values as a contiguous matrix, whose rows are the first `row_axes` axes."""
    return _flat(builder.contiguous(view), row_axes)


def _flat(view: View, row_axes: int) -> View:
    columns = math.prod(view.shape[row_axes:])
    return replace(view, shape=(view.count // columns, columns), strides=(columns, 1))


class CpuBuilder(Builder):
    """It fixes the order of every sum, and packs weights for the processor's vectors."""

    rules: ClassVar = {"convolution": _convolution, "convolution_backward": _convolution_backward}

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def reduce(self, combine: Combine, source: View, axes: Collection[int], out: View) -> View:
        rows = max(axes, key=lambda axis: source.shape[axis] * (axis < len(source.shape) - 1), default=0)
        if axes and source.count >= _SMALL_SUM and (rows < len(source.shape) - 1 or out.count == 1):
            parts = _parts(source.shape[rows])
            if parts > 1:
                partial = View.temporary([parts if axis == rows else n for axis, n in enumerate(out.shape)], out.dtype)
                self._accumulate(combine, source.split(rows, parts), partial.split(rows, parts))
                source = partial
        return self._accumulate(combine, source, out)

    def _accumulate(self, combine: Combine, source: View, out: View) -> View:
        if combine == "sum" and out.dtype == torch.float32 and source.count > _LONG_SUM * out.count:
            return self.copy(out, self._accumulate(combine, source, View.temporary(out.shape, torch.float64)))
        self.fill(out, identity(combine, out.dtype))
        self.map(out.expanded(source.shape), read(source), combine)
        return out

    def product(self, out: View, left: View, right: View) -> None:
        out, left, right = (view.expanded((1, 1, *view.shape)[-3:]) for view in (out, left, right))
        stack, rows, columns = out.shape
        depth = left.shape[2]
        parts = _parts(depth)
        if parts > 1 and rows * columns <= _SMALL_RESULT and left.strides[1] < left.strides[2]:
            # A small layer's weight gradient: the depth is the batch, so it is summed in parts too.
            partial = View.temporary((stack, parts, rows, columns), out.dtype)
            self._multiply(partial, left.split(2, parts).taking((0, 2, 1, 3)), right.split(1, parts))
            self._accumulate("sum", partial, out.taking((0, None, 1, 2)))
        else:
            self._multiply(*(view.taking((0, None, 1, 2)) for view in (out, left, right)))

    def _multiply(self, out: View, left: View, right: View) -> None:
        width = self.target.lanes * self.target.vectors  # a panel: the columns that a product computes at once
        columns = right.shape[3]
        panels = math.ceil(columns / width)
        in_place = right.strides[3] == 1 and columns % self.target.lanes == 0
        if in_place and (panels == 1 or out.shape[2] < _WORTH_PACKING_ROWS or right.strides[2] <= _NEAR_ROWS):
            right = right.rearranged(lambda axes: [*axes[:3], (panels, width), (min(width, columns), 1)])
        else:
            right = self._pack(right, panels, min(width, math.ceil(columns / self.target.lanes) * self.target.lanes))
        shared_by_rows = right.rearranged(lambda axes: [*axes[:2], (out.shape[2], 0), *axes[2:]])
        self.add(Call("multiply", out, (left, shared_by_rows)))

    def _pack(self, matrix: View, panels: int, width: int) -> View:
        """A copy in panels of `width` columns, which the product reads in order."""
        if (matrix, "packed") not in self._copies:
            shape = (*matrix.shape[:2], panels, matrix.shape[2], width)
            copy = View.temporary(shape, matrix.dtype).taking((0, 1, 3, 2, 4))
            self.add(Call("pack", copy, (matrix,)))
            self._copies[matrix, "packed"] = copy
        return self._copies[matrix, "packed"]


def _parts(rows: int) -> int:
    size = _LONG_PART_ROWS if rows >= _LONG_BATCH and rows % _LONG_PART_ROWS == 0 else PART_ROWS
    return rows // size if rows % size == 0 else 1
