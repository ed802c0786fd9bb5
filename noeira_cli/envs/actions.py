"""Converts an agent's actions, which are in ±1 or indices, to those of a task's space."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from noeira_cli.envs.task import constant
from noeira_cli.errors import UsageError
from noeira_cli.networks.heads import Categorical, without_illegal

HUGE_BOUND = 1e15
"""An action bound from this size on, such as the largest float32, is a way of saying that there is none."""


def is_discrete(space: Space) -> bool:
    """Whether an action space is Discrete or MultiDiscrete, rather than a Box. Any other raises."""
    if isinstance(space, spaces.Box):
        return False
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return True
    raise UsageError(f"An action space must be a Box, Discrete or MultiDiscrete, not {space}.")


class BoxActions(nn.Module):
    """Rescales [-1, 1] to a Box. A missing bound is taken to be 2 from the other, or ±1 if both are missing."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.shape = space.shape
        self.width, self.choices = math.prod(space.shape), ()
        self.whole = not np.issubdtype(space.dtype, np.floating)
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        low = np.where(np.abs(low) < HUGE_BOUND, low, np.where(np.abs(high) < HUGE_BOUND, high - 2, -1))
        high = np.where(np.abs(high) < HUGE_BOUND, high, low + 2)
        self.centre = constant((high + low) / 2, torch.float32)
        self.radius = constant((high - low) / 2, torch.float32)
        self.low = constant(_rounded_towards(low, high))
        self.high = constant(_rounded_towards(high, low))

    def forward(self, action: Tensor) -> Tensor:
        scaled = (self.centre + self.radius * action).clamp(self.low, self.high).reshape(-1, *self.shape)
        return scaled.round() if self.whole else scaled

    def random(self, batch: int) -> Tensor:
        """Sample uniform actions in the agent's form, within [-1, 1]."""
        return 2 * torch.rand(batch, self.width, device=self.low.device) - 1


def _rounded_towards(bound: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Round a bound to float32 without passing it."""
    nearest = bound.astype(np.float32)
    return np.where((nearest - bound) * (other - bound) < 0, np.nextafter(nearest, other.astype(np.float32)), nearest)


def box_within(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    """A float32 Box that rounding has not taken past these bounds."""
    return spaces.Box(_rounded_towards(low, high), _rounded_towards(high, low))


def has_huge_bound(space: Space) -> bool:
    """Whether it is a Box with a finite bound that `BoxActions` takes for none."""
    sizes = np.abs(np.array([space.low, space.high], np.float64)) if isinstance(space, spaces.Box) else np.zeros(0)
    return bool((np.isfinite(sizes) & (sizes >= HUGE_BOUND)).any())


class ChoiceActions(nn.Module):
    """Turns an index for each dimension, [B, dimensions], into a Discrete or MultiDiscrete action."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        self.choices = tuple(np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist())
        self.shape, self.width = space.shape or (), len(self.choices)
        self.sizes = constant(self.choices)
        self.start = constant(np.ravel(space.start), torch.int64)
        self.distribution = Categorical(self.choices)

    def forward(self, action: Tensor) -> Tensor:
        return (action.long() + self.start).reshape(-1, *self.shape)

    def random(self, batch: int) -> Tensor:
        """Sample uniform actions in the agent's form: an index for each dimension."""
        return torch.randint(2**62, (batch, self.width), device=self.sizes.device) % self.sizes

    def random_legal(self, mask: Tensor) -> Tensor:
        """Sample uniformly among the choices that `mask`, [B, all choices], allows."""
        return self.distribution.sample(without_illegal(torch.zeros_like(mask, dtype=torch.float32), mask))


Actions = BoxActions | ChoiceActions
"""`width` is that of an agent's action, and `choices` has the size of each discrete dimension."""


def actions_for(space: Any) -> Actions:
    """Return the module that converts an agent's actions to those of `space`."""
    return ChoiceActions(space) if is_discrete(space) else BoxActions(space)
