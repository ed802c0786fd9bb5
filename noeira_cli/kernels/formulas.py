"""Cheaper forms of activations, for kernels that are compiled for a CPU.

The vectorised tanh and log1p that Inductor calls take several times as long as its exp. These need
one exp each, and stay within a few float32 roundings of the exact value.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MISH_IS_LINEAR = 20.0


def tanh(x: Tensor) -> Tensor:
    """Compute tanh with one exp. Near zero that quotient loses digits, so a Taylor series takes over."""
    if x.dtype != torch.float32:
        return NotImplemented
    square, decay = x * x, torch.exp(-2 * x.abs())
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    quotient = (1 - decay) / (1 + decay)
    return torch.where(square < 0.03, series, torch.where(x < 0, -quotient, quotient))


def mish(x: Tensor) -> Tensor:
    """x tanh(log(1 + e)) = x n / (n + 2), where e = exp(x) and n = e (e + 2)."""
    if x.dtype != torch.float32:
        return NotImplemented
    e = x.clamp(max=_MISH_IS_LINEAR).exp()
    n = e * (e + 2)
    return x * (n / (n + 2))


def mish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """Return `gradient` times the derivative of `mish` at `x`."""
    if x.dtype != torch.float32:
        return NotImplemented
    x = x.clamp(max=_MISH_IS_LINEAR)
    e = x.exp()
    n = e * (e + 2)
    reciprocal = 1 / (n + 2)
    return gradient * reciprocal * (n + 4 * x * (e * (e + 1) * reciprocal))


aten = torch.ops.aten
FOR_CPU: dict[Any, Callable[..., Tensor]] = {
    aten.tanh.default: tanh,
    aten.mish.default: mish,
    aten.mish_backward.default: mish_backward,
}
