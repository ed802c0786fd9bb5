"""Networks rebuilt from torch's own layers, in float64, for the agents to be compared with."""

import torch
from torch import nn


def rebuilt(mlp, member=None, activation=nn.ReLU, before_each=None):
    """`before_each` makes a layer, from its width, to go in front of every linear one."""

    def own(parameter):
        return (parameter if member is None else parameter[member]).detach().double().clone()

    layers = []
    for index, (weight, bias) in enumerate(zip(mlp.weights, mlp.biases, strict=True)):
        linear = nn.Linear(*own(weight).shape)
        linear.weight.data, linear.bias.data = own(weight).T.contiguous(), own(bias)[0]
        layers += [before_each(linear.in_features), linear] if before_each else [linear]
        if index < len(mlp.weights) - 1:
            if mlp.norms:
                layers.append(norm := nn.LayerNorm(linear.out_features))
                norm.weight.data, norm.bias.data = own(mlp.norms[index].scale)[0], own(mlp.norms[index].shift)[0]
            layers.append(activation())
    return nn.Sequential(*layers).double()


def assert_same_weights(mlp, reference, member=None, atol=2e-5):
    linears = [layer for layer in reference.modules() if isinstance(layer, nn.Linear)]
    for ours, theirs in zip(mlp.weights, linears, strict=True):
        torch.testing.assert_close(
            (ours if member is None else ours[member]).double(), theirs.weight.T, atol=atol, rtol=0
        )


def descend(optimiser, loss, max_norm=None):
    optimiser.zero_grad()
    loss.backward()
    if max_norm:
        nn.utils.clip_grad_norm_([p for group in optimiser.param_groups for p in group["params"]], max_norm)
    optimiser.step()
    return loss.item()


@torch.no_grad()
def track(target, online, tau):
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.copy_((1 - tau) * old + tau * new)


@torch.no_grad()
def shake(module, size=0.1):
    """So that no weight is zero, or equal to its target's."""
    for parameter in module.parameters():
        parameter += size * torch.randn_like(parameter)
