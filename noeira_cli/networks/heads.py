"""Policy heads. They avoid `torch.distributions`, whose checks read the device."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0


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
        mean, log_std = self.body(obs).chunk(2, dim=-1)
        log_std = log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)
        noise = torch.randn(mean.shape, device=mean.device)
        raw = mean + log_std.exp() * noise
        gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        # log(1 - tanh²), in a form that stays exact where tanh rounds to 1.
        squash = 2 * (math.log(2) - raw - softplus(-2 * raw))
        return torch.tanh(raw), (gaussian - squash).sum(-1)


class Argmax(nn.Module):
    """Chooses the action with the highest value: [B, 1]."""

    def __init__(self, values: nn.Module) -> None:
        super().__init__()
        self.values = values

    def forward(self, obs: Tensor) -> Tensor:
        return self.values(obs).argmax(dim=-1, keepdim=True)
