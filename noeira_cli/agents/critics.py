"""Q-ensemble functions that SAC, TD3 and CrossQ share."""

import torch
from torch import Tensor, nn


def q_values(critics: nn.Module, obs: Tensor, action: Tensor, members: Tensor | None = None) -> Tensor:
    """Return each critic's Q-values, [critics, B], or only those of `members`."""
    return critics(torch.cat([obs, action], dim=-1), members).squeeze(-1)


def regression(q: Tensor, target: Tensor, weight: Tensor | float) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the critic loss, half the sum of the critics' mean squared errors, and the metrics to log."""
    error = q - target
    loss = 0.5 * (weight * error.square()).mean(1).sum()
    return loss, {"critic_loss": loss * (2 / len(q)), "mean_q": q.mean(), "td_error": error.abs().mean(0)}
