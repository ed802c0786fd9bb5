"""Transitions of one step or several, sampled uniformly."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from noeira_cli.replay.base import Layout, Transitions
from noeira_cli.replay.ring import Ring, Span
from noeira_cli.settings import Count
from noeira_cli.spaces.batches import each, leading, where


class Batch(NamedTuple):
    """Sampled transitions. The value of each is `reward + discount × value(next_obs)`."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    discount: Tensor
    """γ to the power of the steps taken, or 0 after a termination. A time limit bootstraps."""
    weight: Tensor | float = 1.0
    """The importance weight of each transition's loss."""


class UniformReplay(Ring):
    """A transition spans `n_step` steps, or fewer where its episode ends first.

    A row is the observation, the action, each step's reward, the last observation, and the number
    of steps to discount that one's value by, which is 0 if the episode terminated.
    """

    kind, gives_steps = "transitions", True

    def __init__(self, layout: Layout, capacity: Count = 1_000_000, n_step: Span = 1) -> None:
        widths = [layout.observation_column(), layout.action_size, n_step, layout.observation_column(), 1]
        super().__init__(layout, n_step, widths, capacity)

    def add(self, new: Transitions) -> Tensor:
        if self.span == 1:  # the common case, in far fewer operations
            columns = [new.obs, new.action, new.reward[:, None], new.next_obs, ~new.terminated[:, None]]
            return self.write(columns, new.valid)
        recent = self.slide(new)
        steps = recent.valid.sum(1, keepdim=True)
        last = (steps[..., 0] - 1).clamp(min=0)

        def at_last_step(field: Tensor) -> Tensor:
            return field.take_along_dim(leading(last, field), 1)[:, 0]

        obs, next_obs = each(lambda field: field[:, 0], recent.obs), each(at_last_step, recent.next_obs)
        columns = [obs, recent.action[:, 0], torch.where(recent.valid, recent.reward, 0), next_obs]
        return self.write([*columns, steps[:, 0] * (1 - at_last_step(recent.terminated))], recent.valid[:, 0, 0])

    def sample(self, batch_size: int, gamma: float, step: Tensor) -> tuple[Batch, Tensor]:
        index = self.draw(batch_size)
        return self.read(index, gamma), index

    def read(self, index: Tensor, gamma: float) -> Batch:
        """Return the rows at `index` as a batch, with their n-step rewards and discounts."""
        obs, action, rewards, next_obs, steps = self.columns(index)
        if self.span == 1:
            return Batch(obs, action, rewards[:, 0], next_obs, gamma * steps[:, 0])
        reward = (rewards * gamma ** torch.arange(self.span, device=index.device)).sum(1)
        return Batch(obs, action, reward, next_obs, torch.where(steps > 0, gamma**steps, 0)[:, 0])

    def single_steps(self, copies: int) -> Iterator[Transitions]:
        """For `n_step` above 1, no step may have been skipped. An episode that terminates within it is left out."""
        added = int(self.added)
        oldest_first = torch.arange(max(added - self.capacity, 0), added) % self.capacity
        for copy in range(min(copies, len(oldest_first))):
            yield self._taken_apart(oldest_first[copy::copies])

    def _taken_apart(self, index: Tensor) -> Transitions:
        obs, action, rewards, next_obs, spans = self.columns(index)
        row, spans = torch.arange(len(index)), spans[:, 0]
        terminated, known = spans == 0, row >= 0
        done = terminated
        if self.span > 1:  # an episode's last `span` rows all show its termination
            before = torch.where(terminated, -1, row).cummax(0).values
            known = ~terminated | ((before >= 0) & (spans[before] == self.span) & (row - before <= self.span))
            terminated = terminated & (row - before == self.span)
            done = terminated | (spans == 1)
            next_obs = where(done, next_obs, each(lambda part: part.roll(-1, 0), obs))
            known &= done | (row < row[-1])
        fields = obs, action, rewards[:, 0], next_obs, terminated, done | (row == (row * known).max()), known
        return Transitions(*(each(lambda part: part[known], field) for field in fields))
