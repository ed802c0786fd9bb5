"""The value of one element, as a typed expression tree. Each back end has a printer for it."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from noeira_cli.kernels.plan.views import View

DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
"""Those that a formula can compute in."""
_FUNCTIONS = "abs sqrt exp expm1 log log1p tanh erf sin cos tan asin acos atan atan2 asinh cosh floor ceil round trunc"
_FUNCTIONS += " lerp sigmoid softplus softplus_backward mish mish_backward floor_divide remainder"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS = {"mul": "*", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
INFIX = ("+", "-", "*", "/", "&", "|", "^", *_COMPARISONS.values())


class UnsupportedError(Exception):
    """No code is generated for this use of an operator, so torch runs it."""


def _infix(symbol: str, reflected: bool = False) -> Callable[["Formula", "Formula | float"], "Formula"]:
    return lambda own, other: apply(symbol, other, own) if reflected else apply(symbol, own, other)


class Formula:
    """Python's operators build larger ones. `==` and `!=` are `equals` and `differs`, so that it can be a key."""

    dtype: torch.dtype

    __add__, __sub__, __mul__, __truediv__ = _infix("+"), _infix("-"), _infix("*"), _infix("/")
    __radd__, __rsub__ = _infix("+", reflected=True), _infix("-", reflected=True)
    __rmul__, __rtruediv__ = _infix("*", reflected=True), _infix("/", reflected=True)
    __and__, __or__, __xor__ = _infix("&"), _infix("|"), _infix("^")
    __lt__, __le__, __gt__, __ge__ = _infix("<"), _infix("<="), _infix(">"), _infix(">=")
    equals, differs = _infix("=="), _infix("!=")

    def __neg__(self) -> "Formula":
        return apply("negate", self)

    def to(self, dtype: torch.dtype) -> "Formula":
        """Convert, as torch does: any value but 0 is true."""
        return self if dtype == self.dtype != torch.bool else Apply("convert", (self,), dtype)

    def nodes(self) -> Iterator["Formula"]:
        """Yield each of its parts once, from left to right."""
        seen, stack = set(), [self]
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                yield node
                stack += reversed(node.arguments) if isinstance(node, Apply) else ()

    def views(self) -> tuple[View, ...]:
        """The views that it reads, once each."""
        return tuple(dict.fromkeys(node.view for node in self.nodes() if isinstance(node, Read)))

    def substituted(self, change: Callable[[View], "View | Formula"]) -> "Formula":
        """The same formula, with each view that it reads replaced."""
        changed = functools.cache(lambda view: read(change(view)))

        @functools.cache
        def visit(node: Formula) -> Formula:
            if isinstance(node, Apply):
                return Apply(node.function, tuple(map(visit, node.arguments)), node.dtype)
            return changed(node.view) if isinstance(node, Read) else node

        return visit(self)


@dataclass(eq=False)
class Read(Formula):
    """An element of a view."""

    view: View

    def __post_init__(self) -> None:
        self.dtype = self.view.dtype


@dataclass(eq=False)
class Number(Formula):
    """A constant. It raises UnsupportedError if the dtype cannot hold it."""

    value: float
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if self.dtype == torch.bool:
            self.value = int(bool(self.value))
        elif self.dtype.is_floating_point:
            self.value = float(self.value)
        elif torch.iinfo(self.dtype).min <= self.value <= torch.iinfo(self.dtype).max:
            self.value = int(self.value)
        else:
            raise UnsupportedError


@dataclass(eq=False)
class Apply(Formula):
    """One of `INFIX`, `convert`, `where`, `negate`, `invert`, or a function that every back end defines."""

    function: str
    arguments: tuple[Formula, ...]
    dtype: torch.dtype


def read(source: View | Formula) -> Formula:
    """The formula for a view's elements."""
    return Read(source) if isinstance(source, View) else source


def apply(function: str, *arguments: Formula | float) -> Formula:
    """Apply a function in the widest dtype of its arguments. A plain number takes that dtype."""
    alike = _promoted(arguments)
    return Apply(function, alike, torch.bool if function in _COMPARISONS.values() else alike[0].dtype)


def where(condition: Formula, chosen: Formula | float, otherwise: Formula | float) -> Formula:
    """One of two values. Both may be computed."""
    truth = condition if condition.dtype == torch.bool else condition.differs(0)
    alike = _promoted((chosen, otherwise))
    return Apply("where", (truth, *alike), alike[0].dtype)


def _promoted(arguments: tuple[Formula | float, ...]) -> tuple[Formula, ...]:
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in arguments if isinstance(each, Formula)))
    typed = (each if isinstance(each, Formula) else Number(each, dtype) for each in arguments)
    return tuple(each if each.dtype == dtype else each.to(dtype) for each in typed)


# Torch's elementwise operators. Each is given an operator's arguments in the order of its schema, already converted to
# the type that the operator computes in. One formula serves the plain, in-place and `_foreach_` forms.


def _scaled(value: Formula, factor: Formula | None) -> Formula:
    return value if factor is None or (isinstance(factor, Number) and factor.value == 1) else factor * value


def _clamp(x: Formula, low: Formula | None = None, high: Formula | None = None) -> Formula:
    x = x if low is None else apply("larger", x, low)
    return x if high is None else apply("smaller", x, high)


def _divide(a: Formula, b: Formula, rounding: str | None = None) -> Formula:
    if rounding == "trunc":
        raise UnsupportedError
    return apply("floor_divide", a, b) if rounding else a / b


def _power(x: Formula, exponent: Formula) -> Formula:
    power = exponent.value if isinstance(exponent, Number) else math.nan
    if x.dtype.is_floating_point:
        root = apply("sqrt", x)
        simple = {1: x, 2: x * x, 3: x * x * x, 0.5: root, -0.5: 1 / root, -1: 1 / x}
        return simple.get(power, apply("pow", x, exponent))
    if power == 2:
        return x * x
    raise UnsupportedError


def _real(x: Formula) -> Formula:
    """In a dtype that has infinities."""
    return x if x.dtype.is_floating_point else x.to(torch.float64)


_PREDICATES: dict[str, Callable[..., Formula]] = {
    **{name: partial(apply, symbol) for name, symbol in _COMPARISONS.items()},
    "logical_and": lambda a, b: a.differs(0) & b.differs(0),
    "logical_or": lambda a, b: a.differs(0) | b.differs(0),
    "logical_xor": lambda a, b: a.differs(0) ^ b.differs(0),
    "logical_not": lambda x: x.equals(0),
    "isnan": lambda x: x.differs(x),
    "isinf": lambda x: apply("abs", _real(x)).equals(math.inf),
    "isposinf": lambda x: _real(x).equals(math.inf),
    "isneginf": lambda x: _real(x).equals(-math.inf),
}
"""These compute in the type of their operands, and not of their result."""

FORMULAS: dict[str, Callable[..., Formula]] = {
    **_PREDICATES,
    **{name: partial(apply, name) for name in _FUNCTIONS.split()},
    **{name: partial(apply, symbol) for name, symbol in _OPERATORS.items()},
    "add": lambda a, b, alpha=None: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=None: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=None: b - _scaled(a, alpha),
    "div": _divide,
    "addcmul": lambda x, a, b, value=None: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value=None: x + _scaled(a, value) / b,
    "pow": _power,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0).to(torch.int32) - (x < 0).to(torch.int32)),
    "bitwise_not": lambda x: x.equals(0) if x.dtype == torch.bool else apply("invert", x),
    **dict.fromkeys(("maximum", "clamp_min"), partial(apply, "larger")),
    **dict.fromkeys(("minimum", "clamp_max"), partial(apply, "smaller")),
    "clamp": _clamp,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "relu": lambda x: where(x < 0, 0, x),
    "threshold_backward": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
}


def elementwise(name: str, out: View, arguments: Sequence[Any], in_place: bool) -> Formula:
    """Apply one of the `FORMULAS` to an operator's arguments."""
    if name not in FORMULAS or (name == "round" and len(arguments) > 1):
        raise UnsupportedError
    dtype = _result_type(arguments) if name in _PREDICATES or (in_place and name != "masked_fill") else out.dtype

    def converted(argument: Any) -> Any:
        if isinstance(argument, View):
            return read(argument).to(dtype)
        return Number(argument, dtype) if isinstance(argument, int | float) else argument

    return FORMULAS[name](*map(converted, arguments)).to(dtype)


def _result_type(arguments: Sequence[Any]) -> torch.dtype:
    """The dtype that torch computes in: that of the first argument, promoted by the second."""
    first, *others = (
        torch.empty((1,) * len(each.shape), dtype=each.dtype) if isinstance(each, View) else each
        for each in arguments
        if isinstance(each, View | int | float)
    )
    return torch.result_type(first, others[0] if others else first)
