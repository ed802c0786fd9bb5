"""Torch's elementwise operators as C++ formulas. The functions that they call are in maths.h.

A formula is given an operator's arguments in the order of its schema, each already converted to the type that the
operator computes in. One formula serves the plain, in-place and `_foreach_` forms.
"""

from collections.abc import Callable

import torch

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}


class UnsupportedError(Exception):
    """There is no C++ for this use of an operator, so torch runs it."""


def converted(text: str, dtype: torch.dtype) -> str:
    """C++ for a value converted to `dtype`."""
    return f"uint8_t(({text}) != 0)" if dtype == torch.bool else f"{C_TYPES[dtype]}({text})"


def literal(value: float, dtype: torch.dtype) -> str:
    """C++ for a number of this dtype."""
    if dtype == torch.bool:
        return converted(str(int(bool(value))), dtype)
    if dtype.is_floating_point:
        special = {"inf": "__builtin_inf()", "-inf": "-__builtin_inf()", "nan": '__builtin_nan("")'}
        return converted(special.get(repr(float(value)), repr(float(value))), dtype)
    if not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        raise UnsupportedError
    return converted(f"{int(value) % 2**64}ull" if abs(value) >= 2**31 else str(int(value)), dtype)


def _scaled(value: str, factor: str | None) -> str:
    return value if factor is None or factor.endswith(("(1)", "(1.0)")) else f"{factor} * {value}"


def _clamp(x: str, low: str | None = None, high: str | None = None) -> str:
    x = x if low is None else f"larger({x}, {low})"
    return x if high is None else f"smaller({x}, {high})"


def _divide(a: str, b: str, rounding: str | None = None) -> str:
    if rounding == "trunc":
        raise UnsupportedError
    return f"floor_divide({a}, {b}, fault)" if rounding else f"{a} / {b}"


def _power(x: str, exponent: str) -> str:
    simple = {1: x, 2: f"{x} * {x}", 3: f"{x} * {x} * {x}", 0.5: f"sqrt({x})", -0.5: f"1 / sqrt({x})", -1: f"1 / {x}"}
    if x.startswith(("float", "double")):
        known = {literal(power, dtype): text for power, text in simple.items() for dtype in _FLOATS}
        return known.get(exponent, f"pow({x}, {exponent})")
    if exponent.endswith("(2)"):
        return simple[2]
    raise UnsupportedError


def _call(name: str, *more: str) -> Callable[..., str]:
    return lambda *operands: f"{name}({', '.join((*operands, *more))})"


def _infix(symbol: str) -> Callable[..., str]:
    return lambda a, b: f"{a} {symbol} {b}"


_FLOATS = (torch.float32, torch.float64)
_FUNCTIONS = "abs sqrt exp expm1 log log1p tanh erf sin cos tan asin acos atan atan2 asinh cosh floor ceil round trunc"
_FUNCTIONS += " lerp sigmoid softplus softplus_backward mish mish_backward"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

PREDICATES: dict[str, Callable[..., str]] = {
    **{name: _infix(symbol) for name, symbol in _COMPARISONS.items()},
    "logical_and": lambda a, b: f"({a} != 0) & ({b} != 0)",
    "logical_or": lambda a, b: f"({a} != 0) | ({b} != 0)",
    "logical_xor": lambda a, b: f"({a} != 0) ^ ({b} != 0)",
    "logical_not": lambda x: f"{x} == 0",
    "isnan": lambda x: f"{x} != {x}",
    "isinf": lambda x: f"abs({x}) == __builtin_inf()",
    "isposinf": lambda x: f"{x} == __builtin_inf()",
    "isneginf": lambda x: f"{x} == -__builtin_inf()",
}
"""These compute in the type of their operands, and not of their result."""

FORMULAS: dict[str, Callable[..., str]] = {
    **PREDICATES,
    **{name: _call(name) for name in _FUNCTIONS.split()},
    "add": lambda a, b, alpha=None: f"{a} + {_scaled(b, alpha)}",
    "sub": lambda a, b, alpha=None: f"{a} - {_scaled(b, alpha)}",
    "rsub": lambda a, b, alpha=None: f"{b} - {_scaled(a, alpha)}",
    "mul": _infix("*"),
    "div": _divide,
    "floor_divide": _call("floor_divide", "fault"),
    "remainder": _call("remainder", "fault"),
    "addcmul": lambda x, a, b, value=None: f"{x} + {_scaled(a, value)} * {b}",
    "addcdiv": lambda x, a, b, value=None: f"{x} + {_scaled(a, value)} / {b}",
    "pow": _power,
    "neg": lambda x: f"-{x}",
    "reciprocal": lambda x: f"1 / {x}",
    "rsqrt": lambda x: f"1 / sqrt({x})",
    **dict.fromkeys(("sign", "sgn"), lambda x: f"({x} > 0) - ({x} < 0)"),
    "bitwise_and": _infix("&"),
    "bitwise_or": _infix("|"),
    "bitwise_xor": _infix("^"),
    "bitwise_not": lambda x: f"!{x}" if "!= 0" in x else f"~{x}",
    **dict.fromkeys(("maximum", "clamp_min"), _call("larger")),
    **dict.fromkeys(("minimum", "clamp_max"), _call("smaller")),
    "clamp": _clamp,
    "where": lambda condition, a, b: f"{condition} != 0 ? {a} : {b}",
    "masked_fill": lambda x, mask, value: f"{mask} != 0 ? {value} : {x}",
    "relu": lambda x: f"{x} < 0 ? 0 : {x}",
    "threshold_backward": lambda gradient, x, threshold: f"{x} <= {threshold} ? 0 : {gradient}",
    "tanh_backward": lambda gradient, y: f"{gradient} * (1 - {y} * {y})",
    "sigmoid_backward": lambda gradient, y: f"{gradient} * (1 - {y}) * {y}",
}
