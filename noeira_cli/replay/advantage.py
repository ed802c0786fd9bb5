"""Generalised advantage estimation, with V-trace's corrections."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from noeira_cli.errors import UsageError


def compute_advantage(
    values: Tensor,
    rewards: Tensor,
    dones: Tensor,
    ratios: Tensor | None = None,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> Tensor:
    """Advantages for tensors of shape [segments, steps], laid out as PufferLib's are.

    Column t holds the value of observation t, and the reward and done flag that arrived with it. So
    the last column only bootstraps, and its advantage is 0. `ratios` are π/π_old for each column's
    action. Without them, and with clips of at least 1, this is plain GAE.
    """
    ratios = torch.ones_like(values) if ratios is None else ratios
    if not values.dim() or any(part.shape != values.shape for part in (rewards, dones, ratios)):
        shapes = ", ".join(str(list(part.shape)) for part in (values, rewards, dones, ratios))
        raise UsageError(f"values, rewards, dones and ratios must share one shape, [segments, steps], not {shapes}.")
    going, ratios = dones[..., 1:] == 0, ratios[..., :-1]
    errors = rewards[..., 1:] + going * values[..., 1:] * gamma - values[..., :-1]
    decays = ratios.clamp(max=c_clip) * going * (gamma * gae_lambda)
    return pad(trace_back(ratios.clamp(max=rho_clip) * errors, decays), (0, 1))


def trace_back(errors: Tensor, decays: Tensor) -> Tensor:
    """Solves A[t] = errors[t] + decays[t] × A[t + 1] along the last axis, in log₂(steps) passes."""
    reach = 1
    while reach < errors.shape[-1]:
        errors = errors + decays * pad(errors[..., reach:], (0, reach))
        decays = decays * pad(decays[..., reach:], (0, reach))
        reach *= 2
    return errors
