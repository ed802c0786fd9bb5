"""Normalisation: of a layer, of a batch, and by running statistics.

Parameters are [1, width], so that they broadcast alike alone and stacked in an ensemble.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from noeira_cli.networks import replicas


class LayerNorm(nn.Module):
    """`nn.LayerNorm`, with parameters that can be stacked in an ensemble."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(1, width)), nn.Parameter(torch.zeros(1, width))

    def forward(self, x: Tensor, own: Callable[[Tensor], Tensor] = lambda parameter: parameter) -> Tensor:
        return layer_norm(x, x.shape[-1:]) * own(self.scale) + own(self.shift)


class RMSNorm(nn.Module):
    """Divides each row by its root mean square, and scales each column."""

    EPS = 1e-6

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1, width))

    def forward(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.EPS).rsqrt() * self.scale


class BatchNorm(nn.Module):
    """`nn.BatchNorm1d`, with parameters that can be stacked in an ensemble, and statistics over all replicas.

    It finds the mean and the mean square in one pass, which is accurate for values near 0, such as a layer's.
    `raw_inputs` may be far from 0, so they are centred first.
    """

    mean: Tensor
    variance: Tensor
    MOMENTUM, EPS = 0.01, 1e-5

    def __init__(self, width: int, raw_inputs: bool = False) -> None:
        super().__init__()
        self.raw_inputs = raw_inputs
        self.scale, self.shift = nn.Parameter(torch.ones(1, width)), nn.Parameter(torch.zeros(1, width))
        self.register_buffer("mean", torch.zeros(1, width))
        self.register_buffer("variance", torch.ones(1, width))

    def forward(self, x: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return the normalised `rows`. In training, the statistics are those of all rows."""
        x, mean, variance = x.to(self.scale.dtype), self.mean, self.variance
        if self.training:
            origin = replicas.mean(x.detach().mean(-2, keepdim=True)) if self.raw_inputs else 0
            centred = x - origin if self.raw_inputs else x
            offset, square = (replicas.mean(each.mean(-2, keepdim=True)) for each in (centred, centred * centred))
            mean, variance = origin + offset, (square - offset * offset).clamp(min=0)
            with torch.no_grad():
                count = x.shape[-2] * replicas.count()
                self.mean += self.MOMENTUM * (mean - self.mean)
                self.variance += self.MOMENTUM * (variance * (count / max(count - 1, 1)) - self.variance)
        gain = self.scale * (variance + self.EPS).rsqrt()
        if self.raw_inputs:
            return (x[..., rows, :] - mean) * gain + self.shift
        return x[..., rows, :] * gain + (self.shift - mean * gain)


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017). For its first `warm_up` training passes it is batch norm."""

    mean: Tensor
    variance: Tensor
    passes: Tensor
    MOMENTUM, EPS, MAX_SCALE, MAX_SHIFT = 0.01, 1e-3, 3.0, 5.0

    def __init__(self, width: int, warm_up: int) -> None:
        super().__init__()
        self.warm_up = warm_up
        self.scale, self.shift = nn.Parameter(torch.ones(1, width)), nn.Parameter(torch.zeros(1, width))
        self.register_buffer("mean", torch.zeros(1, width))
        self.register_buffer("variance", torch.ones(1, width))
        self.register_buffer("passes", torch.zeros(1, 1, dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        running_std = (self.variance + self.EPS).sqrt()
        if not self.training:
            return (x - self.mean) * (self.scale / running_std) + self.shift
        mean = replicas.mean(x.mean(-2, keepdim=True))
        variance = replicas.mean((x - mean).square().mean(-2, keepdim=True))
        std = (variance + self.EPS).sqrt()
        with torch.no_grad():
            warm = self.passes >= self.warm_up
            stretch = torch.where(warm, (std / running_std).clamp(1 / self.MAX_SCALE, self.MAX_SCALE), 1)
            offset = torch.where(warm, ((mean - self.mean) / running_std).clamp(-self.MAX_SHIFT, self.MAX_SHIFT), 0)
            self.mean += self.MOMENTUM * (mean - self.mean)
            self.variance += self.MOMENTUM * (variance - self.variance)
            self.passes += 1
        return (x - mean) * (stretch * self.scale / std) + (offset * self.scale + self.shift)


class Normaliser(nn.Module):
    """Standardises by the mean and variance of all that it has seen, and clips to ±10."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    CLIP, EPS = 10.0, 1e-8

    def __init__(self, width: int, centre: bool = True) -> None:
        super().__init__()
        self.centre = centre
        # Start from a unit Gaussian with a tiny count, so that it can be used before it has seen any data.
        self.register_buffer("count", torch.full((), 1e-4, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(width, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self.mean, self.variance
        if x.shape[-1] < len(mean):  # only the actor's part of an observation, which comes first
            mean, variance = mean[: x.shape[-1]], variance[: x.shape[-1]]
        centred = x - mean.to(x.dtype) if self.centre else x
        return (centred * (variance + self.EPS).rsqrt().to(x.dtype)).clamp(-self.CLIP, self.CLIP)

    def undo(self, x: Tensor) -> Tensor:
        """The raw values that give `x`, but for clipping."""
        return x * (self.variance + self.EPS).sqrt().to(x.dtype) + self.centre * self.mean.to(x.dtype)

    def observe(self, x: Tensor, counted: Tensor) -> None:
        """Update the statistics from the rows of `x`, [B, width], where `counted` is true, over all replicas."""
        deviation = torch.where(counted[:, None], x.double() - self.mean, 0)
        new, sums, squares = replicas.total([counted.sum().double(), deviation.sum(0), deviation.square().sum(0)])
        count = self.count + new
        shift = sums / count
        self.variance.copy_(((self.count * self.variance + squares) / count - shift.square()).clamp(min=0))
        self.mean += shift
        self.count.copy_(count)


class TailNormaliser(Normaliser):
    """Leaves the first `skip` columns as they are, and normalises the `width` that follow."""

    def __init__(self, skip: int, width: int) -> None:
        super().__init__(width)
        self.skip = skip

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, : self.skip], super().forward(x[:, self.skip :])], dim=1)

    def observe(self, x: Tensor, counted: Tensor) -> None:
        """Update the statistics from the last columns of `x`."""
        super().observe(x[:, -len(self.mean) :], counted)


class Unchanged(nn.Identity):
    """Stands in for a `Normaliser` that is switched off."""

    def undo(self, x: Tensor) -> Tensor:
        """There is nothing to undo."""
        return x

    def observe(self, x: Tensor, counted: Tensor) -> None:
        """Do nothing: there are no statistics to update."""
