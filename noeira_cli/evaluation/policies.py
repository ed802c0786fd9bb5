"""The policy modules that evaluation, export and `load_policy` use, and how one that trains on a GPU is scored."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn.functional import pad

from noeira_cli.agents.base import Agent, OffPolicyAgent, Recurrent
from noeira_cli.envs.actions import actions_for
from noeira_cli.envs.env import Env
from noeira_cli.envs.multi_agent import Lineup
from noeira_cli.errors import UsageError
from noeira_cli.kernels.runner import Kernel
from noeira_cli.kernels.trace import standing_in
from noeira_cli.spaces.batches import flatten
from noeira_cli.spaces.observations import Observations
from noeira_cli.spaces.parts import observation_size, seen_by_actor, source_of
from noeira_cli.system.transfers import Download, Upload


class ObservationReader:
    """Reads the observations that a policy is given, in the form of the task's `space` or in the environment's own."""

    def __init__(self, space: Space) -> None:
        self.space, self.size, self.parts = space, observation_size(space), Observations.of(space).parts
        self._hosted, self._nested = source_of(space) is not None, bool(self.parts[0].path)

    def read(self, obs: Any, device: torch.device) -> tuple[Tensor, bool]:
        """Return a flat batch, and whether `obs` was a single observation, with no batch axis."""
        if not self._is_own(obs):
            return flatten(self.space, _tensors(obs, device)), False
        values = [np.asarray(_on_cpu(part.pick(obs))) for part in self.parts]
        single = all(value.shape == part.space.shape for part, value in zip(self.parts, values, strict=True))
        columns = []
        for part, value in zip(self.parts, values, strict=True):
            batch = value[None] if single else value
            if batch.shape[1:] != part.space.shape or not batch.ndim:
                raise UsageError(
                    f"The policy takes a batch of observations, [B, {self.size}], or the environment's own. "
                    f"{part.name} has shape {list(value.shape)}, and its space is {part.space}."
                )
            columns.append(part.encode(batch))
        return torch.from_numpy(np.concatenate(columns, axis=1, dtype=np.float32)).to(device), single

    def _is_own(self, obs: Any) -> bool:
        """Whether it is anything but a batch in the task's form."""
        if isinstance(obs, Mapping):
            if not self._hosted:
                return np.shape(self.parts[0].pick(obs)) == self.parts[0].space.shape
            return not isinstance(self.space, spaces.Dict) or any(
                name not in obs or np.shape(obs[name])[1:] != box.shape or np.shape(obs[name]) == box.shape
                for name, box in self.space.items()
            )
        if self._nested:
            return self._hosted and isinstance(obs, tuple)
        shape, own_shape = np.shape(obs), self.parts[0].space.shape
        if shape == own_shape:
            return self._hosted or shape[0] > 1
        return self._hosted and shape[1:] != (self.size,)


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _tensors(obs: Any, device: torch.device) -> Any:
    if isinstance(obs, Mapping):
        return {key: _tensors(value, device) for key, value in obs.items()}
    return torch.as_tensor(obs, device=device)


class Policy(nn.Module):
    """Maps raw observations, [B, O] or a dict of [B, ...], to actions in the task's units, with no exploration.

    It also takes a Gymnasium environment's own observations. One of those alone gives one action, in NumPy.
    It takes no critic-only group. With an LSTM, a history or a planner it keeps a memory for each row, until
    `reset`. One that was trained with action masks needs `action_mask`, unless that is part of the observation.
    """

    def __init__(self, agent: Agent, observation_space: Space, action_space: Space) -> None:
        super().__init__()
        self.observation_space, self.action_space = seen_by_actor(observation_space), action_space
        self.observation_size = observation_size(self.observation_space)
        self.reader = ObservationReader(self.observation_space)
        self.inputs = agent.problem.observations
        self.normaliser, self.greedy = agent.normaliser, agent.greedy()
        self.actions = actions_for(action_space).to(self.device)
        self._memory: Tensor | None = None
        self._earlier = self.inputs.stack_size + self.inputs.past_size

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.greedy.parameters()).device

    @property
    def memory_size(self) -> int:
        """The width of what it remembers of an episode: the earlier observations, and then a recurrent state."""
        return self._earlier + (self.greedy.memory_size if isinstance(self.greedy, Recurrent) else 0)

    @property
    def takes_mask(self) -> bool:
        """Whether it needs an action mask beside each observation."""
        return self.inputs.mask_size > 0 and self.inputs.mask_start is None

    def forward(self, obs: Any, action_mask: Any = None) -> Any:
        flat, single = self.reader.read(obs, self.device)
        action = self._act(flat, action_mask, explore=False)
        return action[0].detach().cpu().numpy().astype(self.action_space.dtype)[()] if single else action

    def _act(self, flat: Tensor, mask: Any, explore: bool) -> Tensor:
        if flat.shape[1] != self.observation_size:
            raise UsageError(f"The policy takes a batch of observations, [B, {self.observation_size}].")
        if self.takes_mask:
            mask = None if mask is None else torch.as_tensor(mask, device=flat.device).reshape(len(flat), -1)
            if mask is None or mask.shape[1] != self.inputs.mask_size:
                raise UsageError(
                    "The policy was trained with action masks. Call policy(obs, action_mask), with "
                    f"{self.inputs.mask_size} entries for each observation."
                )
        if self._memory is None or len(self._memory) != len(flat):
            self._memory = flat.new_zeros(len(flat), self.memory_size)
        action, memory = self.step(flat, self._memory.to(flat.device), mask if self.takes_mask else None, explore)
        self._memory = memory.detach()
        return action

    def step(self, flat: Tensor, memory: Tensor, mask: Tensor | None, explore: bool = False) -> tuple[Tensor, Tensor]:
        """Return the actions for flat observations, and the next memory. It keeps nothing."""
        stacked, history = self.inputs.remember(self.inputs.arrange(flat, mask), memory)
        if not isinstance(self.greedy, Recurrent):
            return self.actions(self.greedy(self.normaliser(stacked))), history
        action, state = self.greedy(self.normaliser(stacked), memory[:, self._earlier :], explore)
        return self.actions(action), torch.cat([history, state], dim=1) if self._earlier else state

    def reset(self, mask: Any = None) -> None:
        """Clear the memory of the rows where `mask`, [B], is true, or of all rows. Call it when episodes end."""
        if mask is None or self._memory is None:
            self._memory = None
        elif self.memory_size:
            self._memory = self._memory.masked_fill(torch.as_tensor(mask, device=self._memory.device)[:, None], 0)


class SampledPolicy(Policy):
    """Explores as its agent did at the step `steps` of training: by sampling, noise or ε-greedy choices."""

    steps: Tensor

    def __init__(self, agent: Agent, observation_space: Space, action_space: Space, steps: int) -> None:
        super().__init__(agent, observation_space, action_space)
        self.agent = agent if isinstance(agent, OffPolicyAgent) else None
        self.register_buffer("steps", torch.tensor(steps))

    @property
    def memory_size(self) -> int:
        return super().memory_size if self.agent is None else self._earlier + self.agent.layout.memory_size

    def step(self, flat: Tensor, memory: Tensor, mask: Tensor | None, explore: bool = False) -> tuple[Tensor, Tensor]:
        if self.agent is None:
            return super().step(flat, memory, mask, explore=True)
        problem = self.agent.problem
        stacked, history = self.inputs.remember(self.inputs.arrange(flat, mask), memory)
        whole = pad(stacked, (0, problem.observation_size - problem.actor_observation_size))  # its actor reads no more
        state = memory[:, self._earlier :].clone()
        action = self.agent.act(self.normaliser(whole), self.steps, state)
        return self.actions(action), torch.cat([history, state], dim=1)


class TeamPolicy(nn.Module):
    """Maps a multi-agent env's observations, [B, agents, O], to its actions. `policy[tag]` is one `Policy`."""

    def __init__(self, lineup: Lineup, members: list[Policy]) -> None:
        super().__init__()
        self.lineup, self.members, self._members = lineup, nn.ModuleList(members), members
        self.observation_space, self.action_space = lineup.joint_spaces
        self.observation_size = observation_size(self.observation_space)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self._members[0].device

    def __getitem__(self, tag: str) -> Policy:
        return dict(zip(self.lineup.tags, self._members, strict=True))[tag]

    def forward(self, obs: Any, action_mask: Any = None) -> Tensor:
        masks = None if action_mask is None else torch.as_tensor(action_mask, device=self.device)
        obs, shape = torch.as_tensor(obs, device=self.device), self.observation_space.shape
        if obs.shape[1:] != shape:
            raise UsageError(f"The policy takes a batch of observations, [B, {shape[0]}, {shape[1]}].")
        actions = []
        for index, (member, side) in enumerate(zip(self._members, self.lineup.sides.values(), strict=True)):
            own = self.lineup.observations(obs, index)[:, : member.observation_size]
            # A frozen policy is part of the others' environment, so it samples its actions as it did in training.
            actions.append(member._act(own, self.lineup.masks(masks, index), explore=side.frozen))
        return self.lineup.join(actions)

    def reset(self, mask: Any = None) -> None:
        """Clear the memory where `mask` is true, or everywhere. It is [B] for whole environments, or [B, agents]."""
        if mask is not None:
            mask = torch.as_tensor(mask, device=self.device)
            mask = mask.reshape(len(mask), -1).expand(-1, self.observation_space.shape[0])
        for index, member in enumerate(self._members):
            member.reset(None if mask is None else self.lineup.take(mask, index))


Acting = Policy | TeamPolicy


def moved_to_cpu(policy: nn.Module) -> AbstractContextManager[None]:
    """Within the block, the policy runs on the CPU with a copy of its weights, so no step waits for the GPU."""
    return standing_in(policy, {tensor: tensor.detach().cpu() for tensor in (*policy.parameters(), *policy.buffers())})


class GpuPlanner(nn.Module):
    """Runs a planning policy on the GPU, as the CPU is too slow. A step is one upload, one kernel and one download."""

    obs: Tensor
    starting: Tensor
    memory: Tensor
    action: Tensor

    def __init__(self, policy: Policy, env: Env) -> None:
        super().__init__()
        assert isinstance(policy.greedy, Recurrent)
        self.policy, self.device = policy, policy.device
        self._starting = torch.ones(env.num_envs, dtype=torch.bool)
        obs = torch.zeros(env.num_envs, policy.observation_size)
        self._upload = Upload({"obs": obs, "starting": self._starting}, self.device)
        buffers = self._upload.on_device | {
            "memory": torch.zeros(env.num_envs, policy.memory_size, device=self.device),
            "action": torch.zeros(env.num_envs, *(env.action_space.shape or ()), device=self.device),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self._download = Download(self.action)
        self.kernel: Kernel = self.plan
        """What `forward` runs: `plan`, or a CUDA graph of it."""

    @torch.no_grad()
    def plan(self) -> None:
        """Kernel: choose the actions."""
        memory = self.memory.masked_fill(self.starting[:, None], 0)
        action, memory = self.policy.step(self.obs, memory, None)
        self.memory.copy_(memory)
        self.action.copy_(action)

    def forward(self, obs: Any) -> Tensor:
        self._upload.send({"obs": flatten(self.policy.observation_space, obs), "starting": self._starting})
        self._starting.fill_(False)
        self.kernel()
        self._download.start()
        return self._download.wait()

    def reset(self, mask: Tensor | None = None) -> None:
        """Clear the planner's memory where `mask` is true, or everywhere, because new episodes start there."""
        self._starting |= True if mask is None else mask
