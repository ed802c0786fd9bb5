"""Policy heads. They avoid `torch.distributions`, whose checks read the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0
ILLEGAL = -1e30
"""The score of a choice that cannot be made. It is finite, so that a row with no legal choice gives no NaN."""


class SquashedGaussian(nn.Module):
    """A diagonal Gaussian through tanh. `body` gives the means, then the log standard deviations."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action."""
        mean, _ = self.body(obs).chunk(2, dim=-1)
        return torch.tanh(mean)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterised action and its log-density."""
        return self.squash(self.body(obs))

    def bound(self, log_std: Tensor) -> Tensor:
        """Keep the body's log standard deviations within limits."""
        return log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)

    def squash(self, outputs: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The action and log-density for the body's `outputs`, and standard normal `noise`, by default fresh."""
        mean, log_std = outputs.chunk(2, dim=-1)
        log_std = self.bound(log_std)
        noise = torch.randn(mean.shape, device=mean.device) if noise is None else noise
        raw = mean + log_std.exp() * noise
        gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        # log(1 - tanh²), in a form that stays exact where tanh rounds to 1.
        squash = 2 * (math.log(2) - raw - softplus(-2 * raw))
        return torch.tanh(raw), (gaussian - squash).sum(-1)


class Gaussian(nn.Module):
    """A diagonal Gaussian whose mean is a network's output, and whose log standard deviation is a parameter."""

    def __init__(self, size: int, log_std: float = 0.0) -> None:
        super().__init__()
        self.inputs = size
        self.log_std = nn.Parameter(torch.full((size,), log_std))

    def mode(self, mean: Tensor) -> Tensor:
        """Return the most likely action."""
        return mean

    def sample(self, mean: Tensor) -> Tensor:
        """Sample an action, without clipping it."""
        return mean + self.log_std.exp() * torch.randn(mean.shape, device=mean.device)

    def score(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The action's log-density and the distribution's entropy: [B] each."""
        spread = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        log_prob = -0.5 * ((action - mean) * (-self.log_std).exp()).square().sum(-1) - spread
        return log_prob, (spread + 0.5 * self.inputs).expand(len(mean))


class Categorical(nn.Module):
    """An independent categorical distribution for each action dimension, from concatenated logits."""

    columns: Tensor
    padding: Tensor

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        self.inputs, self.ragged = sum(choices), len(set(choices)) > 1
        sizes, offsets = torch.tensor(choices)[:, None], torch.arange(max(choices))
        self.register_buffer("padding", offsets >= sizes, persistent=False)
        self.register_buffer("columns", sizes.cumsum(0) - sizes + offsets * (offsets < sizes), persistent=False)

    def _table(self, logits: Tensor) -> Tensor:
        """Arrange the logits as [B, dimensions, most choices], padding the dimensions that have fewer."""
        if self.ragged:
            return logits[:, self.columns].masked_fill(self.padding, 2 * ILLEGAL)
        return logits.unflatten(1, self.columns.shape)

    def mode(self, logits: Tensor) -> Tensor:
        """Return the most likely choices: [B, dimensions]."""
        return self._table(logits).argmax(-1)

    def sample(self, logits: Tensor) -> Tensor:
        """Sample a choice in each dimension: [B, dimensions]."""
        table = self._table(logits)
        return (table + gumbel(table)).argmax(-1)

    def score(self, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The choices' log-probability and the distribution's entropy: [B] each."""
        table = self._table(logits).float().log_softmax(-1)
        chosen = action[..., None] == torch.arange(table.shape[-1], device=table.device)
        return torch.where(chosen, table, 0).sum((1, 2)), -(table.exp() * table).sum((1, 2))


def without_illegal(scores: Tensor, mask: Tensor) -> Tensor:
    """Lower the scores of the choices where `mask` is 0, so far that none is ever sampled or the best."""
    return scores.masked_fill(mask == 0, ILLEGAL)


def gumbel(like: Tensor) -> Tensor:
    """Draw Gumbel noise. The argmax of its sum with log-weights is a sample in proportion to the weights."""
    return -(-torch.rand(like.shape, device=like.device).clamp(min=1e-20).log()).log()
