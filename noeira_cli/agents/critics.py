"""What the actor-critics do alike with an ensemble of Q networks."""

import torch
from torch import Tensor, nn


def q_values(critics: nn.Module, obs: Tensor, action: Tensor, members: Tensor | None = None) -> Tensor:
    """Each critic's values: [critics, B]."""
    return critics(torch.cat([obs, action], dim=-1), members).squeeze(-1)


def regression(q: Tensor, target: Tensor, weight: Tensor | float) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, half the sum of the critics' mean squared errors, and what to log of it."""
    error = q - target
    loss = 0.5 * (weight * error.square()).mean(1).sum()
    return loss, {"critic_loss": loss * (2 / len(q)), "mean_q": q.mean(), "td_error": error.abs().mean(0)}
