"""The statements of one Triton program, and how a formula is printed as such statements on tiles."""

import contextlib
import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from noeira_cli.kernels.plan.formulas import INFIX, Apply, Formula, Number, Read, apply, where
from noeira_cli.kernels.plan.views import View

_FORMS = {symbol: f"{{}} {symbol} {{}}" for symbol in INFIX} | {
    "where": "tl.where({}, {}, {})",
    "invert": "~{}",
    "abs": "tl.abs({})",
    "round": "libdevice.rint({})",
    "from_bfloat16": "({}.to(tl.int32) << 16).to(tl.float32, bitcast=True)",
    "bits": "{}.to(tl.int32, bitcast=True)",
    ">>": "{} >> {}",
}
_FLOAT32_FORMS = {"/": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
"""Triton's plain division and root are approximate. So is its exp, and so libdevice has all other functions."""
_BOOLEAN_FORMS = {"+": "{} | {}", "-": "{} ^ {}", "*": "{} & {}"}
_BOOLEAN_FORMS |= {symbol: f"{{}}.to(tl.int32) {symbol} {{}}.to(tl.int32)" for symbol in ("<", "<=", ">", ">=")}
_INTEGER_FORMS = {"fmod": "{} % {}", "/": "{} // {}"} | dict.fromkeys(("floor", "ceil", "round", "trunc"), "{}")


@dataclass(eq=False)
class Statement:
    """A line, with the memory that it loads or stores. With a `body`, it heads a loop whose turns are independent."""

    text: str
    loads: View | None = None
    stores: View | None = None
    tile: Hashable | None = None
    """Equal for two stores of the same elements."""
    body: list["Statement"] = field(default_factory=list)

    def with_body(self) -> Iterator["Statement"]:
        """Yield this statement, and all those within it."""
        yield self
        for inner in self.body:
            yield from inner.with_body()

    def must_follow(self, earlier: list["Statement"]) -> bool:
        """Whether it conflicts with any of those."""
        return any(
            own is not None and theirs is not None and own.overlaps(theirs)
            for one in self.with_body()
            if one.loads or one.stores
            for statement in earlier
            for other in statement.with_body()
            for own, theirs in ((one.loads, other.stores), (one.stores, other.loads), (one.stores, other.stores))
        )


class Value(NamedTuple):
    """A variable of a program. It has one dimension for each of these axes of the operation, in their order."""

    name: str
    axes: tuple[int, ...] = ()

    def along(self, axes: Sequence[int]) -> str:
        """Its text, with a dimension of size 1 for each of the axes that it lacks."""
        if not self.axes or self.axes == tuple(axes):
            return self.name
        return f"{self.name}[{', '.join(':' if axis in self.axes else 'None' for axis in axes)}]"


def type_name(dtype: torch.dtype) -> str:
    """Triton's name for it."""
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


class Code:
    """Collects a program's statements in `block`. An expression is computed once, while its variable is in scope."""

    def __init__(self) -> None:
        self.block: list[Statement] = []
        self._names: ChainMap[str, str] = ChainMap()
        self._count = itertools.count()

    def variable(self) -> str:
        """A new name."""
        return f"v{next(self._count)}"

    def define(self, form: str, *values: Value, axes: Sequence[int] | None = None) -> Value:
        """Assign `form`, filled in with the values as they broadcast. `axes` are the result's, if it changes them."""
        if form == "{}":
            return values[0]
        common = sorted({axis for value in values for axis in value.axes})
        text = form.format(*(value.along(common) for value in values))
        if text not in self._names:
            self._names[text] = self.variable()
            self.block.append(Statement(f"{self._names[text]} = {text}"))
        return Value(self._names[text], tuple(common if axes is None else axes))

    @contextlib.contextmanager
    def loop(self, size: int, step: int) -> Iterator[str]:
        """Within the block, statements go inside a loop. Yields its variable."""
        name, outer = self.variable(), self.block
        outer.append(Statement(f"for {name} in range(0, {size}, {step}):"))
        self.block, self._names = outer[-1].body, self._names.new_child()
        yield name
        self.block, self._names = outer, self._names.parents

    def number(self, number: Number, shape: Sequence[int] = ()) -> str:
        """The text of a constant tile."""
        digits = repr(number.value) if math.isfinite(number.value) else f'float("{number.value}")'
        return f"tl.full({tuple(shape)}, {digits}, {type_name(number.dtype)})"

    def value(self, formula: Formula, element: Callable[[View], Value]) -> Value:
        """Compute a formula, given a way to get each view's tile."""

        @functools.cache
        def visit(node: Formula) -> Value:
            if isinstance(node, Read):
                return element(node.view)
            if isinstance(node, Number):
                return self.define(self.number(node))
            assert isinstance(node, Apply)
            if node.function in _EXPANSIONS:
                return visit(_EXPANSIONS[node.function](*node.arguments))
            return self.define(_form(node), *map(visit, node.arguments))

        return visit(formula)


def _form(node: Apply) -> str:
    function, dtype = node.function, node.arguments[0].dtype
    if function == "convert" and dtype == node.dtype:
        return "{}"
    if function == "convert":
        return "{} != 0" if node.dtype == torch.bool else f"{{}}.to({type_name(node.dtype)})"
    own = {torch.float32: _FLOAT32_FORMS, torch.float64: {}, torch.bool: _BOOLEAN_FORMS}.get(dtype, _INTEGER_FORMS)
    in_libdevice = f"libdevice.{function}({', '.join(['{}'] * len(node.arguments))})"
    return (_FORMS | own).get(function, in_libdevice)


# The functions that Triton and libdevice lack, in terms of those that they have.


def _nonzero(divisor: Formula) -> Formula:
    """A tile's padding may hold 0, and a whole number cannot be divided by that."""
    return divisor if divisor.dtype.is_floating_point else where(divisor.equals(0), 1, divisor)


def _remainder(a: Formula, b: Formula) -> Formula:
    rest = apply("fmod", a, _nonzero(b))
    return where(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(a: Formula, b: Formula) -> Formula:
    if a.dtype.is_floating_point:
        return where(b.equals(0), a / b, apply("round", (a - _remainder(a, b)) / b))
    return a / _nonzero(b) - (apply("fmod", a, _nonzero(b)).differs(0) & ((a < 0) ^ (b < 0))).to(a.dtype)


def _softplus(x: Formula) -> Formula:
    return apply("log1p", apply("exp", x))


def _mish_backward(gradient: Formula, x: Formula) -> Formula:
    squashed = apply("tanh", _softplus(x))
    return gradient * (squashed + x * apply("sigmoid", x) * (1 - squashed * squashed))


def _to_bfloat16(x: Formula) -> Formula:
    """The upper half of a float, rounded to the nearest even."""
    word = Apply("bits", (x,), torch.int32)
    return where(x.differs(x), 0x7FC0, apply(">>", word + 0x7FFF + (apply(">>", word, 16) & 1), 16)).to(torch.int16)


_EXPANSIONS: dict[str, Callable[..., Formula]] = {
    "negate": lambda x: x * -1 if x.dtype.is_floating_point else 0 - x,  # Triton's own would lose the sign of 0
    "larger": lambda a, b: where((a > b) | a.differs(a), a, b),
    "smaller": lambda a, b: where((a < b) | a.differs(a), a, b),
    "lerp": lambda a, b, w: where(apply("abs", w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w)),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "sigmoid": lambda x: 1 / (1 + apply("exp", -x)),
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, _softplus(x * beta) / beta),
    "softplus_backward": lambda g, x, beta, limit: where(x * beta > limit, g, g * apply("sigmoid", x * beta)),
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "mish_backward": _mish_backward,
    "to_bfloat16": _to_bfloat16,
}
