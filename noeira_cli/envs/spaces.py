"""Between a task's spaces and what agents see: flat observations, and actions in ±1 or an index."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from noeira_cli.errors import UsageError


def observation_size(space: Space) -> int:
    """The width of a flattened observation."""
    if isinstance(space, spaces.Box):
        return math.prod(space.shape)
    if isinstance(space, spaces.Dict):
        return sum(observation_size(part) for part in space.values())
    raise UsageError(f"An observation space must be a Box, or a Dict of Boxes, not {space}. One-hot encode it.")


def flatten(space: Space, obs: Any) -> Tensor:
    """[B, O] float32. A Dict's entries are joined in the space's order."""
    if isinstance(obs, Mapping):
        assert isinstance(space, spaces.Dict)
        return torch.cat([flatten(part, obs[key]) for key, part in space.items()], dim=1)
    return obs.reshape(len(obs), -1).float()


def is_discrete(space: Space) -> bool:
    """Whether an action space is a choice rather than a box."""
    if isinstance(space, spaces.Box):
        return False
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return True
    raise UsageError(f"An action space must be a Box, Discrete or MultiDiscrete, not {space}.")


class BoxActions(nn.Module):
    """Rescales [-1, 1] to a Box. A side with no bound is put 2 from the other, or at ±1."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.shape = space.shape
        self.count = self.width = math.prod(space.shape)
        self.whole = not np.issubdtype(space.dtype, np.floating)
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
        high = np.where(np.isfinite(high), high, low + 2)
        bounds = {"centre": (high + low) / 2, "radius": (high - low) / 2, "low": low, "high": high}
        for name, value in bounds.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        scaled = (self.centre + self.radius * action).clamp(self.low, self.high).reshape(len(action), *self.shape)
        return scaled.round() if self.whole else scaled

    def random(self, batch: int) -> Tensor:
        """Uniform actions, as an agent would give them."""
        return 2 * torch.rand(batch, self.width, device=self.low.device) - 1


class ChoiceActions(nn.Module):
    """Decodes one index, [B, 1], into a Discrete action or a combination of MultiDiscrete ones."""

    sizes: Tensor
    strides: Tensor
    start: Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        self.shape = space.shape or ()
        self.count, self.width = math.prod(sizes), 1
        # Capped only so that the tensor can be made: agents refuse far smaller spaces.
        strides = [min(math.prod(sizes[index + 1 :]), 2**62) for index in range(len(sizes))]
        for name, value in {"sizes": sizes, "strides": strides, "start": np.ravel(space.start).tolist()}.items():
            self.register_buffer(name, torch.tensor(value), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        return (action.long() // self.strides % self.sizes + self.start).reshape(len(action), *self.shape)

    def random(self, batch: int) -> Tensor:
        """Uniform actions, as an agent would give them."""
        return torch.randint(min(self.count, 2**62), (batch, 1), device=self.sizes.device)


Actions = BoxActions | ChoiceActions
"""`count` is a Box's size or the number of choices; `width` is that of an agent's action."""


def actions_for(space: Any) -> Actions:
    """The one conversion from an agent's actions to the task's."""
    return ChoiceActions(space) if is_discrete(space) else BoxActions(space)


def to_plain(space: Space) -> dict[str, Any]:
    """A space as plain data, for checkpoints."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {key: to_plain(part) for key, part in space.items()}}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    assert isinstance(space, spaces.MultiDiscrete)
    return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}


def from_plain(plain: dict[str, Any]) -> Space:
    """The inverse of `to_plain`."""
    if plain["type"] == "Dict":
        return spaces.Dict([(key, from_plain(part)) for key, part in plain["spaces"].items()])
    if plain["type"] == "Box":
        dtype = np.dtype(plain["dtype"]).type
        return spaces.Box(np.array(plain["low"], dtype), np.array(plain["high"], dtype), dtype=dtype)
    if plain["type"] == "Discrete":
        return spaces.Discrete(plain["n"], start=plain["start"])
    return spaces.MultiDiscrete(plain["nvec"], start=plain["start"])
