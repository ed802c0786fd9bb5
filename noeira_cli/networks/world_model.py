"""TD-MPC2's networks: everything after the encoder works on latent states."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn

from noeira_cli.networks.factory import BinWriter, Step
from noeira_cli.networks.mlp import MLP, Activation, ensemble, random_members
from noeira_cli.networks.norms import LayerNorm
from noeira_cli.settings import BelowOne, Count, rule

BINS, SYMLOG_LIMIT, SIMPLEX = 101, 10.0, 8


def two_hot(value: Tensor) -> Tensor:
    """[...] -> [..., BINS]: the symlog of each value, split between the two nearest bins."""
    symlog = (value.sign() * value.abs().log1p()).clamp(-SYMLOG_LIMIT, SYMLOG_LIMIT)
    position = (symlog + SYMLOG_LIMIT) * ((BINS - 1) / (2 * SYMLOG_LIMIT))
    return (1 - (position[..., None] - torch.arange(BINS, device=value.device)).abs()).clamp(min=0)


def from_bins(logits: Tensor) -> Tensor:
    """Decode logits over the bins into the value that they predict: [..., BINS] -> [...]."""
    bins = (torch.arange(BINS, device=logits.device) - BINS // 2) * (2 * SYMLOG_LIMIT / (BINS - 1))
    symlog = (logits.softmax(-1) * bins).sum(-1)
    return symlog.sign() * symlog.abs().expm1()


class SimNorm(nn.Module):
    """A softmax within each group of 8 features."""

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, SIMPLEX)).softmax(-1).flatten(-2)

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        return [{"op": "softmax", "group": SIMPLEX}]


class WorldModel(nn.Module):
    """Encoder, dynamics, reward, termination, critics and the policy prior. Inputs are [B, features]."""

    network_kind = "world model"

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        hidden: Sequence[Count] = (512, 512),
        encoder_hidden: Sequence[Count] = (256,),
        latent: Annotated[Count, rule(lambda size: size % SIMPLEX == 0, "that is a multiple of 8")] = 512,
        critics: Annotated[int, Interval(ge=2, lt=1000)] = 5,
        activation: Activation = "mish",
        dropout: BelowOne = 0.01,
    ) -> None:
        super().__init__()
        self.latent, self.critic_count = latent, critics

        @torch.no_grad()
        def mlp(inputs: int, outputs: int, widths: Sequence[int] = hidden, dropout: float = 0.0) -> MLP:
            module = MLP(inputs, outputs, widths, activation, layer_norm=True, dropout=dropout)
            for weight, bias in zip(module.weights, module.biases, strict=True):
                nn.init.trunc_normal_(weight, std=0.02)
                bias.zero_()
            return module

        def value_head(dropout: float = 0.0) -> MLP:
            module = mlp(latent + action_size, BINS, dropout=dropout)
            nn.init.zeros_(module.weights[-1])
            return module

        self.encoder = nn.Sequential(mlp(observation_size, latent, encoder_hidden), LayerNorm(latent), SimNorm())
        self.dynamics = nn.Sequential(mlp(latent + action_size, latent), LayerNorm(latent), SimNorm())
        self.reward = value_head()
        self.termination: nn.Module | None = mlp(latent, 1)
        self.critics = ensemble([value_head(dropout) for _ in range(critics)])
        self.prior = mlp(latent, 2 * action_size)

    def sample_prior(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Sample an action from the prior, with its entropy term: −(action size) × its log-density before the tanh."""
        mean, spread = self.prior(z).chunk(2, dim=-1)
        log_std = -10 + 6 * (spread.tanh() + 1)
        noise = torch.randn(mean.shape, device=z.device)
        log_density = (-0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)
        return torch.tanh(mean + log_std.exp() * noise), -mean.shape[-1] * log_density

    def two_values(self, critics: nn.Module, z: Tensor, action: Tensor) -> Tensor:
        """Return the Q-values, [2, B], of a random pair of `critics`, which are this model's or their targets."""
        return from_bins(critics(torch.cat([z, action], dim=-1), random_members(self.critic_count, 2, z.device)))
