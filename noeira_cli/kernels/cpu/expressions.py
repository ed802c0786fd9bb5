"""Prints a formula as a C++ expression. The functions that it calls are in maths.h."""

from collections.abc import Callable

import torch

from noeira_cli.kernels.plan.formulas import INFIX, Apply, Formula, Number, Read
from noeira_cli.kernels.plan.views import View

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
MAY_FAULT = ("floor_divide", "remainder")
"""The functions that report a division by zero."""
_SPECIAL = {"inf": "__builtin_inf()", "-inf": "-__builtin_inf()", "nan": '__builtin_nan("")'}
_FORMS = {"convert": "{}", "where": "{} ? {} : {}", "negate": "-{}", "invert": "~{}"}
_FORMS |= {symbol: f"{{}} {symbol} {{}}" for symbol in INFIX}


def converted(text: str, dtype: torch.dtype) -> str:
    """C++ for a value converted to `dtype`."""
    return f"uint8_t(({text}) != 0)" if dtype == torch.bool else f"{C_TYPES[dtype]}({text})"


def expression(formula: Formula, element: Callable[[View], str]) -> str:
    """C++ for the formula, given that for each view's element."""
    if isinstance(formula, Read):
        return element(formula.view)
    if isinstance(formula, Number):
        return converted(_digits(formula.value), formula.dtype)
    assert isinstance(formula, Apply)
    arguments = [expression(each, element) for each in formula.arguments]
    if formula.function in _FORMS:
        text = _FORMS[formula.function].format(*arguments)
    else:
        text = f"{formula.function}({', '.join([*arguments, 'fault'] if formula.function in MAY_FAULT else arguments)})"
    # A condition stays as wide as its operands: narrowing it to a byte would change how a loop is vectorised.
    is_condition = formula.dtype == torch.bool and formula.function != "convert"
    return f"({text})" if is_condition else converted(text, formula.dtype)


def _digits(value: float) -> str:
    if isinstance(value, float):
        return _SPECIAL.get(repr(value), repr(value))
    return f"{value % 2**64}ull" if abs(value) >= 2**31 else str(value)
