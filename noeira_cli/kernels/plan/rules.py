"""How each of torch's operators is built from loops and products.

A rule takes the builder, the operator's result, and then its arguments in the order of its schema. One rule serves an
operator and its in-place form, whose result is its first argument. It raises UnsupportedError to leave a case to torch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from noeira_cli.kernels.plan.formulas import Apply, Formula, Number, UnsupportedError, apply, read, where
from noeira_cli.kernels.plan.operations import Builder, Combine
from noeira_cli.kernels.plan.views import Lookup, View

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
Dims = int | Sequence[int] | None


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


# Conversions, copies and constants.


def with_bfloat16(builder: Builder, name: str, out: View, arguments: Sequence[Any]) -> None:
    """The conversions and the sums around a bfloat16 product. Loops hold such values as their 16 bits."""
    operands = [each for each in arguments if isinstance(each, View)]
    adds = name == "add" and sum(bool(view.shape) for view in operands) == 2 and arguments[2] == 1
    if not (adds or name == "_to_copy") or {view.dtype for view in (out, *operands)} - {torch.float32, torch.bfloat16}:
        raise UnsupportedError

    def widened(view: View) -> Formula:
        if view.dtype == torch.float32:
            return read(view)
        return Apply("from_bfloat16", (read(replace(view, dtype=torch.int16)),), torch.float32)

    total = widened(operands[0]) + widened(operands[1]) if adds else widened(operands[0])
    if out.dtype == torch.float32:
        builder.map(out, total)
    else:
        builder.map(replace(out, dtype=torch.int16), Apply("to_bfloat16", (total,), torch.int16))


@_rule("clone", "_to_copy", "lift_fresh_copy")
def _clone(builder: Builder, out: View, source: View, *_: Any) -> None:
    if out != source:
        builder.copy(out, source)


@_rule("copy", "fill", "full", "full_like")
def _assign(builder: Builder, out: View, _: Any, value: View | float, *__: Any) -> None:
    if isinstance(value, View):
        builder.copy(out, value)
    else:
        builder.fill(out, value)


RULES |= dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda builder, out, *_: builder.fill(out, 0))
RULES |= dict.fromkeys(("ones", "ones_like", "new_ones"), lambda builder, out, *_: builder.fill(out, 1))
RULES |= dict.fromkeys(("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"), lambda *_: None)
RULES["scalar_tensor"] = lambda builder, out, value, *_: builder.fill(out, value)
RULES["new_full"] = lambda builder, out, _, __, value, *___: builder.fill(out, value)


@_rule("arange")
def _arange(builder: Builder, out: View, *arguments: Any) -> None:
    numbers = arguments[:-4]  # the others are the dtype, layout, device and pinning
    start, step = numbers[0] if len(numbers) > 1 else 0, numbers[2] if len(numbers) > 2 else 1
    wide = torch.float64 if out.dtype.is_floating_point else torch.int64
    builder.map(out, Number(start, wide) + Number(step, wide) * read(View.counting(out.shape, 0)))


@_rule("flip")
def _flip(builder: Builder, out: View, source: View, dims: Sequence[int]) -> None:
    for axis in (dim % len(source.shape) for dim in dims if source.shape):
        strides = tuple(-stride if each == axis else stride for each, stride in enumerate(source.strides))
        source = replace(source, strides=strides, offset=source.narrowed(axis, source.shape[axis] - 1, 1).offset)
    builder.copy(out, source)


@_rule("cat")
def _cat(builder: Builder, out: View, parts: Sequence[View], dim: int) -> None:
    axis, start = dim % len(out.shape), 0
    for part in parts:
        if part.count:
            builder.copy(out.narrowed(axis, start, part.shape[axis]), part)
            start += part.shape[axis]


@_rule("stack")
def _stack(builder: Builder, out: View, parts: Sequence[View], dim: int) -> None:
    _cat(builder, out, [_unsqueezed(part, dim % len(out.shape)) for part in parts], dim)


@_rule("constant_pad_nd")
def _pad(builder: Builder, out: View, source: View, widths: Sequence[int], value: float) -> None:
    if min(widths, default=0) < 0:
        raise UnsupportedError
    inside = builder.fill(out, value)
    for axis, before in zip(reversed(range(len(out.shape))), widths[::2], strict=False):
        inside = inside.narrowed(axis, before, source.shape[axis])
    builder.copy(inside, source)


@_rule("slice_backward")
def _slice_backward(
    builder: Builder, out: View, gradient: View, _: Any, dim: int, start: int, end: int, step: int
) -> None:
    if step != 1:
        raise UnsupportedError
    axis = dim % len(out.shape)
    first = slice(start, end).indices(out.shape[axis])[0]
    builder.copy(builder.fill(out, 0).narrowed(axis, first, gradient.shape[axis]), gradient)


@_rule("select_backward")
def _select_backward(builder: Builder, out: View, gradient: View, _: Any, dim: int, index: int) -> None:
    axis = dim % len(out.shape)
    builder.copy(builder.fill(out, 0).narrowed(axis, index % out.shape[axis], 1), _unsqueezed(gradient, axis))


def _unsqueezed(view: View, axis: int) -> View:
    return view.taking([*range(axis), None, *range(axis, len(view.shape))])


# Reductions and products.


def _reduction(out: View, source: View, dims: Dims) -> tuple[View, list[int]]:
    """The result with an axis of size 1 for each one that is reduced, and those axes."""
    rank = len(source.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    axes = sorted({axis % rank for axis in listed}) if rank else []
    return (out if len(out.shape) == rank else functools.reduce(_unsqueezed, axes, out)), axes


def _reduce(combine: Combine, builder: Builder, out: View, source: View, dims: Any = None, *_: Any) -> None:
    out, axes = _reduction(out, source, None if isinstance(dims, torch.dtype) else dims)
    builder.reduce(combine, source, axes, out)


RULES["sum"] = functools.partial(_reduce, "sum")
RULES |= {"amax": functools.partial(_reduce, "max"), "amin": functools.partial(_reduce, "min")}


@_rule("any")
def _any(builder: Builder, out: View, source: View, dims: Dims = None, *_: Any, combine: Combine = "max") -> None:
    if out.dtype != torch.bool or dims == []:
        raise UnsupportedError
    _reduce(combine, builder, out, source, dims)


RULES["all"] = functools.partial(_any, combine="min")


@_rule("mean")
def _mean(builder: Builder, out: View, source: View, dims: Any = None, *_: Any) -> None:
    _reduce("sum", builder, out, source, dims)
    builder.map(out, read(out) / (source.count // max(out.count, 1)))


@_rule("linalg_vector_norm")
def _norm(builder: Builder, out: View, source: View, order: float, dims: Dims, *_: Any) -> None:
    if order != 2:
        raise UnsupportedError
    value = read(source).to(out.dtype)
    squares = builder.map(View.temporary(source.shape, out.dtype), value * value)
    _reduce("sum", builder, out, squares, dims)
    builder.map(out, apply("sqrt", read(out)))


@_rule("native_layer_norm")
def _layer_norm(
    builder: Builder,
    outs: list[View],
    x: View,
    shape: Sequence[int],
    scale: View | None,
    shift: View | None,
    eps: float,
) -> None:
    (out, mean, reciprocal), dims = outs, range(-len(shape), 0)
    _mean(builder, mean, x, dims)
    centred = read(x) - read(mean)
    squares = builder.map(View.temporary(x.shape, x.dtype), centred * centred)
    _mean(builder, reciprocal, squares, dims)
    builder.map(reciprocal, 1 / apply("sqrt", read(reciprocal) + eps))
    builder.map(out, centred * read(reciprocal))
    for symbol, parameter in (("*", scale), ("+", shift)):
        if parameter is not None:
            builder.map(out, apply(symbol, read(out), read(parameter)))


def _position_of(combine: Combine, builder: Builder, out: View, source: View, dim: int | None, _: bool) -> None:
    """The first index of the largest or smallest value, or of the first NaN."""
    if dim is None or not source.shape:
        raise UnsupportedError
    out, (axis,) = _reduction(out, source, dim)
    best = builder.reduce(combine, source, [axis], View.temporary(out.shape, source.dtype))
    value, position = read(source), read(View.counting(source.shape, axis))
    formula = where(value.equals(read(best)) | value.differs(value), position, source.shape[axis])
    found = builder.map(View.temporary(source.shape, torch.int32), formula)
    builder.copy(out, builder.reduce("min", found, [axis], View.temporary(out.shape, torch.int32)))


RULES |= {"argmax": functools.partial(_position_of, "max"), "argmin": functools.partial(_position_of, "min")}


@_rule("mm", "bmm")
def _product(builder: Builder, out: View, left: View, right: View, *_: Any) -> None:
    if {out.dtype, left.dtype} != {torch.float32} or not left.count * right.count:
        raise UnsupportedError
    builder.product(out, left, right)


# Indexing.


def _looked_up(source: View, indices: Sequence[View | None]) -> View:
    """`source[indices]`, for indices of whole numbers on adjacent axes."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if not given or axes[-1] - axes[0] >= len(axes) or not source.count:
        raise UnsupportedError
    if any(index.dtype not in (torch.int64, torch.int32) for index in given):
        raise UnsupportedError
    rank = max(len(index.shape) for index in given)
    columns = zip(*((1,) * (rank - len(index.shape)) + index.shape for index in given), strict=True)
    common = [math.prod(set(sizes)) for sizes in columns]
    view = source.rearranged(lambda own: [*own[: axes[0]], *((size, 0) for size in common), *own[axes[-1] + 1 :]])
    trailing = [None] * (len(source.shape) - axes[-1] - 1)
    spread = [index.taking([*range(len(index.shape)), *trailing]).expanded(view.shape) for index in given]
    lookups = (
        Lookup(index, source.shape[axis], source.strides[axis]) for index, axis in zip(spread, axes, strict=True)
    )
    return replace(view, lookups=tuple(lookups))


def _along(source: View, dim: int, index: View) -> View:
    """The slices of `source` along one axis that a list of indices picks."""
    if not source.shape or not index.shape:
        raise UnsupportedError
    return _looked_up(source, [*[None] * (dim % len(source.shape)), index])


def _gathered(source: View, dim: int, index: View) -> View:
    """The elements of `source` that `torch.gather` picks."""
    if not source.shape or len(index.shape) != len(source.shape) or not source.count:
        raise UnsupportedError
    axis = dim % len(source.shape)
    strides = tuple(0 if each == axis else stride for each, stride in enumerate(source.strides))
    lookup = Lookup(index, source.shape[axis], source.strides[axis])
    return replace(source, shape=index.shape, strides=strides, lookups=(lookup,))


RULES["index"] = lambda builder, out, source, indices: builder.copy(out, _looked_up(source, indices))
RULES["index_select"] = lambda builder, out, source, dim, index: builder.copy(out, _along(source, dim, index))
RULES["gather"] = lambda builder, out, source, dim, index, _: builder.copy(out, _gathered(source, dim, index))


def _write(builder: Builder, out: View, source: View, places: View, values: View, adds: bool = False) -> None:
    """Make `out` a copy of `source`, with the values put in or added to some `places` of it."""
    if len(values.shape) > len(places.shape) or any(each.indices.overlaps(out) for each in places.lookups):
        raise UnsupportedError
    _clone(builder, out, source)
    builder.scatter(places, values, adds)


@_rule("index_put")
def _index_put(builder: Builder, out: View, source: View, indices: list[View | None], values: View, adds: bool) -> None:
    _write(builder, out, source, _looked_up(out, indices), values, adds)


@_rule("index_copy")
def _index_copy(builder: Builder, out: View, source: View, dim: int, index: View, values: View) -> None:
    _write(builder, out, source, _along(out, dim, index), values)


@_rule("scatter_add")
def _scatter_add(builder: Builder, out: View, source: View, dim: int, index: View, values: View) -> None:
    _write(builder, out, source, _gathered(out, dim, index), replace(values, shape=index.shape), adds=True)
