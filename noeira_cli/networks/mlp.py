"""Multi-layer perceptrons, alone and as ensembles."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from noeira_cli.ranges import Count

Network = Callable[[int, int], nn.Module]
"""Builds a module from its numbers of inputs and outputs. Agents call it for each of their parts."""


class MLP(nn.Module):
    """Linear layers with ReLU between them, initialised as `nn.Linear` is."""

    def __init__(self, inputs: int, outputs: int, hidden: Sequence[Count] = (256, 256)) -> None:
        super().__init__()
        layers = [nn.Linear(a, b) for a, b in pairwise([inputs, *hidden, outputs])]
        # Stored as [inputs, outputs], so that an ensemble is the same thing with one more axis.
        self.weights = nn.ParameterList(layer.weight.detach().T.contiguous() for layer in layers)
        self.biases = nn.ParameterList(layer.bias.detach()[None] for layer in layers)

    def forward(self, x: Tensor) -> Tensor:
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = _affine(x.relu() if index else x, weight, bias)
        return x


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.shape[-1] == 1:
        # BLAS is slow on one column, and a sum fuses with the ReLU before it, both ways.
        return (x * weight.mT).sum(-1, keepdim=True) + bias
    if weight.dim() == 3:
        return torch.bmm(x.expand(len(weight), -1, -1), weight) + bias
    return x @ weight + bias


class _Separate(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self])


def ensemble(network: Network, members: int, inputs: int, outputs: int) -> nn.Module:
    """Independent networks on one input: [B, inputs] -> [members, B, outputs].

    MLPs are stacked, so that each layer of the ensemble is one batched matrix product.
    """
    modules = [network(inputs, outputs) for _ in range(members)]
    stacked = modules[0]
    if type(stacked) is not MLP:
        return _Separate(modules)
    for name in ("weights", "biases"):
        layers = zip(*(getattr(module, name) for module in modules), strict=True)
        setattr(stacked, name, nn.ParameterList(torch.stack(layer).detach() for layer in layers))
    return stacked
