"""Optimisers and target-network updates, with all state in buffers so that they can run inside a kernel."""

import copy
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from noeira_cli.errors import UsageError
from noeira_cli.networks import replicas

# A dead unit's moments decay into denormal floats, which CPUs handle many times more slowly.
# This keeps them normal, and is far too small to move a weight.
_FLOOR = 1e-30
_NEWTON_SCHULZ = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)

M = TypeVar("M", bound=nn.Module)


class Optimiser(nn.Module):
    """The base of optimisers. Their state is saved with an agent's, but is not among its `learned_state`."""


class Adam(Optimiser):
    """Adam. It holds the moments only: the parameters are passed to each step."""

    count: Tensor

    def __init__(
        self, parameters: Sequence[Tensor], betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__()
        self.betas, self.eps = betas, eps
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        for index, parameter in enumerate(parameters):
            self.register_buffer(f"mean_{index}", parameter.new_zeros(parameter.shape))
            self.register_buffer(f"square_{index}", parameter.new_zeros(parameter.shape))

    @torch.no_grad()
    def step(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor], lr: float | Tensor) -> None:
        """Move `parameters` one step against `gradients`."""
        if hasattr(self, f"mean_{len(parameters)}"):
            raise UsageError(
                "An Adam was given only some of the weights that it was built for, so the rest would never learn. "
                "In a variant of a built-in agent, give critic_adam self.critic_parts() in place of self.critics."
            )
        means = [self.get_buffer(f"mean_{index}") for index in range(len(parameters))]
        squares = [self.get_buffer(f"square_{index}") for index in range(len(parameters))]
        grads = list(gradients)
        beta1, beta2 = self.betas
        self.count += 1
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_add_(means, _FLOOR)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)
        torch._foreach_add_(squares, _FLOOR)

        count = self.count.double()
        size = (lr / (1 - torch.exp(count * math.log(max(beta1, _FLOOR))))).to(means[0].dtype)
        unbias = torch.rsqrt(1 - torch.exp(count * math.log(max(beta2, _FLOOR)))).to(means[0].dtype)
        scales = torch._foreach_sqrt(squares)
        torch._foreach_mul_(scales, unbias)
        torch._foreach_add_(scales, self.eps)
        steps = torch._foreach_div(means, scales)
        torch._foreach_mul_(steps, size)
        torch._foreach_sub_(list(parameters), steps)

    def minimise(self, loss: Tensor, module: nn.Module, lr: float | Tensor, max_norm: float | None = None) -> None:
        """Take one step on `loss`. `module` must be the one whose trainable parameters this was built for."""
        parameters = trainable(module)
        grads = gradients(loss, parameters)
        self.step(parameters, grads if max_norm is None else clip_norm(grads, max_norm), lr)


class Muon(Optimiser):
    """Muon (Jordan et al., 2024): Nesterov momentum, with each matrix's step made orthogonal.

    It optimises all of a module's trainable parameters. Vectors take the plain momentum step.
    """

    def __init__(self, module: nn.Module, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        parts: list[Any] = [part for part in module.modules() if hasattr(part, "transposed_weights")]
        transposed = {weight for part in parts for weight in part.transposed_weights()}
        rows = {parameter for part in parts for parameter in part.parameters()} - transposed  # [1, width] vectors
        self.gains: list[float | None] = []
        """√max(1, outputs / inputs) for a matrix, and None for a vector."""
        for index, parameter in enumerate(trainable(module)):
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


def clip_norm(gradients: Sequence[Tensor], limit: float) -> list[Tensor]:
    """Scale the gradients down together until their joint norm is at most `limit`."""
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    scale = (limit / (norm + 1e-6)).clamp(max=1.0)
    return [gradient * scale for gradient in gradients]


def trainable(module: nn.Module) -> list[Tensor]:
    """The parameters that an optimiser moves."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def gradients(loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Compute the gradients of `loss`, averaged over the replicas. A parameter that is unused gets zeros."""
    return replicas.average(torch.autograd.grad(loss, parameters, materialize_grads=True))


def frozen_copy(module: M) -> M:
    """A target network for `module`."""
    return copy.deepcopy(module).requires_grad_(False)


@torch.no_grad()
def polyak(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Move the target's parameters the share `tau` of the way to the online ones."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)
