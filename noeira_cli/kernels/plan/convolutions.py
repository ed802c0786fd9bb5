"""Rules for small 2-D convolutions, as a copy of the image's patches and one matrix product.

So a thread takes its block of images through the whole network. A large convolution is left to torch, whose own code
needs no copy of the patches.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from noeira_cli.kernels.plan.builder import Builder
from noeira_cli.kernels.plan.formulas import UnsupportedError, read
from noeira_cli.kernels.plan.views import View

MOST_PATCH_VALUES = 16_384
"""For one image."""
_CHANNELS_LAST = (0, 2, 3, 1)


def convolution(builder: Builder, out: View, image: View, weight: View, bias: View | None, *settings: Any) -> None:
    """`aten.convolution`."""
    if not builder.convolves:
        raise UnsupportedError
    patches = _matrix(builder, _windows(image, weight, out, *settings))
    rows = View.temporary(out.taking(_CHANNELS_LAST).shape, out.dtype)
    builder.product(_flat(rows, 3), patches, _matrix(builder, weight.taking(_CHANNELS_LAST), 1).taking((1, 0)))
    if bias is None:
        builder.copy(out.taking(_CHANNELS_LAST), rows)
    else:
        builder.map(out.taking(_CHANNELS_LAST), read(rows) + read(bias))


def convolution_backward(
    builder: Builder, outs: Sequence[Any], gradient: View, image: View, weight: View, _: Any, *settings: Any
) -> None:
    """`aten.convolution_backward`: the gradients of the image, the weight and the bias, where they are wanted."""
    if not builder.convolves:
        raise UnsupportedError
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
