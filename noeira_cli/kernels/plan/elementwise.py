"""Torch's elementwise operators as formulas.

Each is given an operator's arguments in the order of its schema, already converted to the type that the operator
computes in. One formula serves the plain, in-place and `_foreach_` forms.
"""

import math
from collections.abc import Callable
from functools import partial

import torch

from noeira_cli.kernels.plan.formulas import Formula, Number, UnsupportedError, apply, where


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


_FUNCTIONS = "abs sqrt exp expm1 log log1p tanh erf sin cos tan asin acos atan atan2 asinh cosh floor ceil round trunc"
_FUNCTIONS += " lerp sigmoid softplus softplus_backward mish mish_backward floor_divide remainder"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {"mul": "*", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}

PREDICATES: dict[str, Callable[..., Formula]] = {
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
    **PREDICATES,
    **{name: partial(apply, name) for name in _FUNCTIONS.split()},
    **{name: partial(apply, symbol) for name, symbol in _INFIX.items()},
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
