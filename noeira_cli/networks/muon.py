"""Muon (Jordan et al., 2024): Nesterov momentum, with each matrix's step made orthogonal."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from noeira_cli.networks.factory import TransposedWeights
from noeira_cli.networks.optim import Optimiser

_NEWTON_SCHULZ = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


class Muon(Optimiser):
    """Optimises all of a module's trainable parameters. Vectors take the plain momentum step."""

    def __init__(self, module: nn.Module, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        parts = [part for part in module.modules() if isinstance(part, TransposedWeights)]
        transposed = {weight for part in parts for weight in part.transposed_weights()}
        rows = {parameter for part in parts for parameter in part.parameters()} - transposed  # [1, width] vectors
        self.gains: list[float | None] = []
        """√max(1, outputs / inputs) for a matrix, and None for a vector."""
        for index, parameter in enumerate(part for part in module.parameters() if part.requires_grad):
            self.register_buffer(f"mean_{index}", torch.zeros_like(parameter))
            if parameter.dim() < 2 or parameter in rows:
                self.gains.append(None)
            else:
                outputs, inputs = (parameter.T if parameter in transposed else parameter.flatten(1)).shape
                self.gains.append(max(1, outputs / inputs) ** 0.5)

    @torch.no_grad()
    def step(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor], lr: float | Tensor) -> None:
        """Move `parameters` one step against `gradients`."""
        for index, (parameter, gradient, gain) in enumerate(zip(parameters, gradients, self.gains, strict=True)):
            mean = self.get_buffer(f"mean_{index}").lerp_(gradient, 1 - self.momentum)
            direction = gradient.lerp(mean, self.momentum)
            if gain is not None:
                direction = gain * _orthogonal(direction.flatten(1)).reshape(parameter.shape)
            parameter -= lr * direction


def _orthogonal(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    x = matrix / matrix.square().sum().sqrt().clamp(min=1e-7)
    for a, b, c in _NEWTON_SCHULZ:
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x
