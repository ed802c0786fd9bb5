"""The policy modules that evaluation, export and `load_policy` use."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.agents.base import Agent, Recurrent
from noeira_cli.envs import spaces
from noeira_cli.envs.lineup import Lineup
from noeira_cli.errors import UsageError


class Policy(nn.Module):
    """Maps raw observations, [B, O] or a dict of [B, ...], to actions in the task's units, with no exploration.

    It takes no critic-only group. With an LSTM or a planner it keeps a memory for each row, until `reset`.
    """

    def __init__(self, agent: Agent, observation_space: Space, action_space: Space) -> None:
        super().__init__()
        self.observation_space, self.action_space = spaces.seen_by_actor(observation_space), action_space
        self.observation_size = spaces.observation_size(self.observation_space)
        self.normaliser, self.greedy = agent.normaliser, agent.greedy()
        self.actions = spaces.actions_for(action_space).to(self.device)
        self._memory: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.greedy.parameters()).device

    def forward(self, obs: Any) -> Tensor:
        return self._act(obs, explore=False)

    def _act(self, obs: Any, explore: bool) -> Tensor:
        flat = spaces.flatten(self.observation_space, self._tensors(obs))
        if flat.shape[1] != self.observation_size:
            raise UsageError(f"The policy takes a batch of observations, [B, {self.observation_size}].")
        flat = self.normaliser(flat)
        if not isinstance(self.greedy, Recurrent):
            return self.actions(self.greedy(flat))
        if self._memory is None or len(self._memory) != len(flat):
            self._memory = flat.new_zeros(len(flat), self.greedy.memory_size)
        action, memory = self.greedy(flat, self._memory.to(flat.device), explore)
        self._memory = memory.detach()
        return self.actions(action)

    def reset(self, mask: Any = None) -> None:
        """Clear the memory of the rows where `mask`, [B], is true, or of all rows. Call it when episodes end."""
        if mask is None or self._memory is None:
            self._memory = None
        else:
            self._memory = self._memory.masked_fill(torch.as_tensor(mask, device=self._memory.device)[:, None], 0)

    def _tensors(self, obs: Any) -> Any:
        if isinstance(obs, Mapping):
            return {key: self._tensors(value) for key, value in obs.items()}
        return torch.as_tensor(obs, device=self.device)


class TeamPolicy(nn.Module):
    """Maps a multi-agent env's observations, [B, agents, O], to its actions. `policy[tag]` is one `Policy`."""

    def __init__(self, lineup: Lineup, members: list[Policy]) -> None:
        super().__init__()
        self.lineup, self.members, self._members = lineup, nn.ModuleList(members), members
        self.observation_space, self.action_space = lineup.joint_spaces
        self.observation_size = spaces.observation_size(self.observation_space)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self._members[0].device

    def __getitem__(self, tag: str) -> Policy:
        return dict(zip(self.lineup.tags, self._members, strict=True))[tag]

    def forward(self, obs: Any) -> Tensor:
        obs, shape = torch.as_tensor(obs, device=self.device), self.observation_space.shape
        if obs.shape[1:] != shape:
            raise UsageError(f"The policy takes a batch of observations, [B, {shape[0]}, {shape[1]}].")
        actions = []
        for index, (member, side) in enumerate(zip(self._members, self.lineup.sides.values(), strict=True)):
            own = self.lineup.observations(obs, index)[:, : member.observation_size]
            # A frozen policy is part of the others' environment, so it samples its actions as it did in training.
            actions.append(member._act(own, explore=side.frozen))
        return self.lineup.join(actions)

    def reset(self, mask: Any = None) -> None:
        """Clear the memory where `mask` is true, or everywhere. It is [B] for whole environments, or [B, agents]."""
        if mask is not None:
            mask = torch.as_tensor(mask, device=self.device)
            mask = mask.reshape(len(mask), -1).expand(-1, self.observation_space.shape[0])
        for index, member in enumerate(self._members):
            member.reset(None if mask is None else self.lineup.take(mask, index))


Acting = Policy | TeamPolicy
