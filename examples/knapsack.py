"""A knapsack game: items arrive one at a time, and each is taken or passed over for good.

noeira check-env env=custom env.task=examples/knapsack.py:Knapsack
noeira train env=custom env.task=examples/knapsack.py:Knapsack agent=dqn total_steps=40_000
"""

import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor

from noeira_cli import Task


class Knapsack(Task):
    """The reward is the value of each item that is taken and fits."""

    def __init__(self, num_envs: int, items: int = 20, capacity: float = 2.0) -> None:
        super().__init__()
        self.items, self.capacity = items, capacity
        self.observation_space = Dict({"item": Box(0, 1, (2,)), "left": Box(0, 1, (2,))})
        self.action_space = Discrete(2)
        # All state is buffers, so it moves to the GPU and into checkpoints with no more code.
        self.register_buffer("item", torch.zeros(num_envs, 2))  # weight, value
        self.register_buffer("room", torch.zeros(num_envs))
        self.register_buffer("to_come", torch.zeros(num_envs, dtype=torch.int64))

    def reset(self, mask: Tensor) -> None:
        # Draw for every environment, and keep the draws where the mask is true: shapes never change.
        self.item = torch.where(mask[:, None], torch.rand_like(self.item), self.item)
        self.room = torch.where(mask, self.capacity, self.room)
        self.to_come = torch.where(mask, self.items, self.to_come)

    def observe(self) -> dict[str, Tensor]:
        left = torch.stack([self.room / self.capacity, self.to_come / self.items], dim=1)
        return {"item": self.item, "left": left}

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        weight, value = self.item.unbind(1)
        packed = (action == 1) & (weight <= self.room)  # a mask, where a loop would have had an `if`
        reward = value * packed
        self.room -= weight * packed
        self.to_come -= 1
        self.item = torch.rand_like(self.item)
        return reward, self.to_come == 0
