"""Multi-layer perceptrons, alone and as ensembles."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from noeira_cli.networks.norms import BatchRenorm, LayerNorm
from noeira_cli.settings import BelowOne, Count

Activation = Literal["relu", "tanh", "elu", "gelu", "silu", "mish", "leaky_relu"]


class MLP(nn.Module):
    """Linear layers, initialised as `nn.Linear` is, with an activation between them.

    A hidden layer is: linear, dropout (the first only), layer norm, activation, batch renormalisation.
    """

    for_images = "cnn"
    """The `network=` that takes its place where the observation holds pictures, unless the user chose this one."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[Count] = (256, 256),
        activation: Activation = "relu",
        layer_norm: bool = False,
        dropout: BelowOne = 0.0,
    ) -> None:
        super().__init__()
        layers = [nn.Linear(a, b) for a, b in pairwise([inputs, *hidden, outputs])]
        # Stored as [inputs, outputs], so that an ensemble is the same thing with one more axis.
        self.weights = nn.ParameterList(layer.weight.detach().T.contiguous() for layer in layers)
        self.biases = nn.ParameterList(layer.bias.detach()[None] for layer in layers)
        self.norms = nn.ModuleList(LayerNorm(width) for width in hidden if layer_norm)
        self.renorms = nn.ModuleList()
        self.activation: Callable[[Tensor], Tensor] = getattr(functional, activation)
        self.dropout = dropout
        self.headless = False
        """Whether it stops at the last hidden layer: see `drop_head`."""

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        """Run the network. In an ensemble, `members` selects which members to run."""

        def own(parameter: Tensor) -> Tensor:
            return parameter if members is None else parameter.index_select(0, members)

        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if self.renorms:
                x = self.renorms[index](x)
            if index == len(self.weights) - 1 and not self.headless:
                # bfloat16 would round a value of 100 to the nearest 0.5, more than the gap between two actions.
                with torch.autocast(x.device.type, enabled=False):
                    return _affine(x, own(weight), own(bias))
            x = _affine(x, own(weight), own(bias))
            if self.dropout and self.training and index == 0:
                x = x * (torch.rand(x.shape, device=x.device) >= self.dropout) / (1 - self.dropout)
            if self.norms:
                x = self.norms[index](x, own)
            x = self.activation(x)
        return x

    def add_batch_renorm(self, warm_up: int) -> None:
        """Renormalise the input of every linear layer."""
        self.renorms.extend(BatchRenorm(len(weight), warm_up) for weight in self.weights)

    def add_layer_norm(self) -> None:
        """Give every hidden layer a layer norm, if it has none."""
        self.norms = nn.ModuleList(LayerNorm(len(weight)) for weight in list(self.weights)[1:])

    def transposed_weights(self) -> list[Tensor]:
        """The layers' matrices, which are [inputs, outputs]."""
        return list(self.weights)

    def drop_head(self) -> int:
        """Remove the output layer. Returns the width of what is left."""
        width = len(self.weights[-1])
        self.weights, self.biases = (nn.ParameterList(list(part)[:-1]) for part in (self.weights, self.biases))
        self.headless = True
        return width

    @torch.no_grad()
    def initialise_orthogonally(self, output_gain: float) -> None:
        """Initialise the weights orthogonally, with a gain of √2 in the hidden layers, and zero the biases."""
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            nn.init.orthogonal_(weight, output_gain if index == len(self.weights) - 1 else 2**0.5)
            bias.zero_()


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.shape[-1] == 1:
        # BLAS is slow on one column, and a sum fuses with the ReLU before it, forwards and backwards.
        return (x * weight.mT).sum(-1, keepdim=True) + bias
    return product(x, weight) + bias


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply by a matrix, [inputs, outputs], or by each of an ensemble's."""
    return torch.bmm(x.expand(len(weight), -1, -1), weight) if weight.dim() == 3 else x @ weight


class _Separate(nn.ModuleList):
    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        outputs = torch.stack([member(x) for member in self])
        return outputs if members is None else outputs.index_select(0, members)


def ensemble(modules: Sequence[nn.Module]) -> nn.Module:
    """Combine networks into an ensemble on one input: [B, inputs] -> [members, B, outputs].

    MLPs are stacked, so that each layer of the ensemble is one batched matrix product.
    """
    return stack(modules) if type(modules[0]) is MLP else _Separate(modules)


def stack(modules: Sequence[nn.Module]) -> nn.Module:
    """Return the first of these like modules, with each tensor replaced by a stack of all of theirs."""
    stacked, states = modules[0], [module.state_dict() for module in modules]
    for name, first in stacked.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        # Not `torch.stack`: on the meta device, where a run's memory is estimated, it spends seconds on imports.
        tensor = torch.empty(len(states), *first.shape, dtype=first.dtype, device=first.device)
        for slot, state in zip(tensor, states, strict=True):
            slot.copy_(state[name])
        learned = isinstance(first, nn.Parameter)
        setattr(stacked.get_submodule(owner), attribute, nn.Parameter(tensor) if learned else tensor)
    return stacked


def random_members(total: int, count: int, device: torch.device) -> Tensor | None:
    """Draw `count` distinct members of an ensemble at random. Returns None if that is all of them."""
    return None if count == total else torch.rand(total, device=device).topk(count).indices
