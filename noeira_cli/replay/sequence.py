"""Short runs of consecutive steps, for agents that learn a model."""

from typing import NamedTuple

import torch
from torch import Tensor

from noeira_cli.ranges import Count
from noeira_cli.replay.base import Layout, Transitions
from noeira_cli.replay.ring import Ring


class Sequences(NamedTuple):
    """`obs` is the first observation, [B, O]. The other fields are [steps, B, ...]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    valid: Tensor
    """1 until the episode ends. After that, every field is 0."""


class SequenceReplay(Ring):
    """A row is the sequence that starts at one step, so none crosses an episode's end or the ring's."""

    kind = "sequences"

    def __init__(self, layout: Layout, capacity: Count = 1_000_000) -> None:
        each = [layout.action_size, 1, layout.observation_size, 1, 1]
        super().__init__(layout, layout.span, [layout.observation_size, *(layout.span * w for w in each)], capacity)

    def add(self, new: Transitions) -> Tensor:
        """Take one step of every environment. Returns where each row went."""
        recent = self.slide(new)
        fields = recent.action, recent.reward, recent.next_obs, recent.terminated
        columns = [recent.obs[:, 0], *(torch.where(recent.valid, field, 0) for field in fields), recent.valid]
        return self.write(columns, recent.valid[:, 0, 0])

    def sample(self, batch_size: int, gamma: float, step: Tensor) -> tuple[Sequences, Tensor]:
        """A batch, and the indices of its rows."""
        index = self.draw(batch_size)
        obs, *rest = self.rows[index].split(self.widths, dim=1)
        action, reward, next_obs, terminated, valid = (x.unflatten(1, (self.span, -1)).transpose(0, 1) for x in rest)
        return Sequences(obs, action, reward[..., 0], next_obs, terminated[..., 0], valid[..., 0]), index

    def learn(self, index: Tensor, logged: dict[str, Tensor]) -> None:
        """Sampling stays uniform."""
