"""Tasks with many agents in each environment, and which policy acts for which of them."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict
from torch import Tensor, nn
from torch.nn.functional import pad

from noeira_cli.envs.actions import Actions, ChoiceActions, actions_for, is_discrete
from noeira_cli.envs.env import Env, Step, Totals
from noeira_cli.envs.task import Task, constant
from noeira_cli.errors import UsageError
from noeira_cli.spaces.observations import mask_part
from noeira_cli.spaces.parts import mask_size, observation_size, pair_to_plain

SHARED = "shared"


class Group(NamedTuple):
    """A number of agents that share their spaces. The spaces describe a single agent."""

    size: int
    observation_space: Space
    action_space: Space


class MultiAgentTask(Task):
    """A task whose observations and actions have an agent axis, and whose reward is [num_envs, agents].

    Where all agents are alike, set `num_agents` and the two spaces, for one agent. Otherwise set
    `groups`: observations and actions are then dicts by group, and agents are numbered in that order.
    `action_masks()` has the same form as the actions, with a last axis of choices.
    """

    num_agents: int
    groups: Mapping[str, Group] | None = None
    agent_axis: Literal["first", "last"] = "first"
    """Whether observations are [num_envs, agents, ...] or [num_envs, ..., agents]. Actions have it first."""

    def active(self) -> Tensor | None:
        """Optional: [num_envs, agents], true for the agents that are in the game."""
        return None


def _groups_of(task: MultiAgentTask) -> dict[str, Group]:
    """Return the task's groups of agents, after checking how it declares them."""
    name = type(task).__name__
    if task.groups is not None:
        groups = dict(task.groups)
    elif all(hasattr(task, attribute) for attribute in ("num_agents", "observation_space", "action_space")):
        groups = {SHARED: Group(task.num_agents, task.observation_space, task.action_space)}
    else:
        raise UsageError(f"{name} must set self.groups, or self.num_agents and both spaces, in __init__.")
    if not groups or not all(isinstance(g, Group) and isinstance(g.size, int) and g.size > 0 for g in groups.values()):
        raise UsageError(f"{name} needs at least one agent in each Group(size, observation_space, action_space).")
    if not all(isinstance(key, str) and key.isidentifier() for key in groups):
        raise UsageError(f"{name}'s groups need names of letters, digits and underscores, not {list(groups)}.")
    if task.agent_axis not in ("first", "last"):
        raise UsageError(f"{name}.agent_axis must be 'first' or 'last', not {task.agent_axis!r}.")
    return groups


def _joint_spaces(groups: Mapping[str, Group]) -> tuple[Box, Box]:
    """Return the [agents, width] observation and action spaces, with each agent's flattened and padded with zeros."""
    count = sum(group.size for group in groups.values())
    observations = max(observation_size(group.observation_space) for group in groups.values())
    actions = max(actions_for(group.action_space).width for group in groups.values())
    return Box(-np.inf, np.inf, (count, observations)), Box(-np.inf, np.inf, (count, actions))


def _join(parts: list[Tensor], width: int) -> Tensor:
    """Flatten, pad and concatenate several [N, some agents, ...] tensors into one [N, agents, width]."""
    flat = [part.reshape(*part.shape[:2], -1).float() for part in parts]
    return torch.cat([pad(part, (0, width - part.shape[2])) for part in flat], dim=1)


class MultiAgentEnv(Env):
    """Observations and actions are in the joint spaces. Episodes start and end for all agents together."""

    task: MultiAgentTask

    def __init__(self, task: MultiAgentTask, num_envs: int, max_episode_steps: int | None = None) -> None:
        groups = _groups_of(task)
        super().__init__(task, num_envs, max_episode_steps, _joint_spaces(groups))
        self.groups, self.num_agents = groups, sum(group.size for group in groups.values())
        self.reward_shape = (num_envs, self.num_agents)
        declared = {name: self._with_agents(group.observation_space, group.size) for name, group in groups.items()}
        self.declared_space = declared[SHARED] if task.groups is None else Dict(list(declared.items()))
        self.samplers = nn.ModuleList(actions_for(group.action_space) for group in groups.values())
        self.obs = self.obs.view(num_envs, self.num_agents, -1)
        self.agent_return = nn.Buffer(torch.zeros(self.reward_shape, dtype=torch.float64))
        self.agent_totals = nn.Buffer(torch.zeros(2, self.num_agents, dtype=torch.float64))
        self._mask_parts = {name: mask_part(*group[1:]) for name, group in groups.items()}
        if width := max(mask_size(group.action_space) for group in groups.values()):
            self._find_masks(any(self._mask_parts.values()), (*self.reward_shape, width))

    def _with_agents(self, space: Space, count: int) -> Space:
        if isinstance(space, Dict):
            return Dict([(key, self._with_agents(part, count)) for key, part in space.items()])
        shape = space.shape or ()
        return Box(-np.inf, np.inf, (count, *shape) if self.task.agent_axis == "first" else (*shape, count))

    def reset(self, seed: int | None = None) -> Tensor:
        self.agent_return.zero_()
        self.agent_totals.zero_()
        return super().reset(seed)

    def step(self, action: Tensor) -> Step:
        action = torch.as_tensor(action)
        return super().step(action[..., None] if action.dim() == 2 else action)

    def _masks_for(self, obs: Tensor) -> Tensor:
        """Masks are [N, agents, most choices]. A group that gives none may take any action."""
        method, parts = getattr(self.task, "action_masks", None), []
        given = method() if callable(method) else None
        given = {SHARED: given} if self.task.groups is None else given or {}
        for (name, group), own in zip(self.groups.items(), self._by_group(obs), strict=True):
            shape = self.num_envs, group.size, mask_size(group.action_space)
            if (observed := self._mask_parts[name]) is not None:
                parts.append(own[..., observed.columns])
            elif given.get(name) is not None:
                parts.append(self._checked_masks(given[name], shape))
            else:
                parts.append(own.new_ones(shape))
        width = self.final_mask.shape[2]
        return torch.cat([pad(part.float(), (0, width - part.shape[2])) for part in parts], dim=1) != 0

    def _by_group(self, joint: Tensor) -> tuple[Tensor, ...]:
        return joint.split([group.size for group in self.groups.values()], dim=1)

    def random_action(self) -> Tensor:
        parts, masks = [], self.action_masks()
        for index, (sampler, group) in enumerate(zip(self.samplers, self.groups.values(), strict=True)):
            assert isinstance(sampler, Actions)
            if masks is not None and isinstance(sampler, ChoiceActions):
                drawn = sampler.random_legal(self._by_group(masks)[index].flatten(0, 1)[:, : sum(sampler.choices)])
            else:
                drawn = sampler.random(self.num_envs * group.size)
            parts.append(sampler(drawn).unflatten(0, (self.num_envs, -1)))
        return _join(parts, math.prod((self.action_space.shape or ())[1:]))

    def for_task(self, action: Tensor) -> Any:
        parts, own = self._by_group(action), {}
        for (name, group), part in zip(self.groups.items(), parts, strict=True):
            shape = group.action_space.shape or ()
            part = part[..., : math.prod(shape)].reshape(self.num_envs, group.size, *shape)
            own[name] = part.long() if is_discrete(group.action_space) else part
        return own[SHARED] if self.task.groups is None else own

    def observe(self) -> Tensor:
        seen: Any = self.task.observe()
        seen = {SHARED: seen} if self.task.groups is None else seen
        parts = [self._flatten(group.observation_space, seen[name]) for name, group in self.groups.items()]
        # A task may return any observation for an inactive agent, so it is zeroed.
        return _join(parts, self.obs.shape[2]).masked_fill(~self._active()[..., None], 0)

    def _flatten(self, space: Space, obs: Any) -> Tensor:
        if isinstance(space, Dict):
            return torch.cat([self._flatten(part, obs[key]) for key, part in space.items()], dim=2)
        obs = obs.movedim(-1, 1) if self.task.agent_axis == "last" else obs
        return obs.reshape(*obs.shape[:2], -1).float()

    def _active(self) -> Tensor:
        active = self.task.active()
        return self.obs.new_ones(self.reward_shape, dtype=torch.bool) if active is None else active.bool().clone()

    def _apply_action(self, action: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        acted = self._active()
        reward, terminated = self.task.step(self.for_task(action))
        return reward.masked_fill(~acted, 0), terminated, {"acted": acted, "left": acted & ~self._active()}

    def _count_reward(self, reward: Tensor) -> None:
        self.agent_return.add_(reward)
        self.agent_totals[0] += reward.sum(0)
        super()._count_reward(reward.mean(1))

    def _end_episodes(self, done: Tensor, diverged: Tensor) -> None:
        self.agent_totals[1] += (self.agent_return * (done & ~diverged)[:, None]).sum(0)
        self.agent_return.masked_fill_(done[:, None], 0)
        super()._end_episodes(done, diverged)

    def _described_spaces(self) -> dict[str, Any]:
        groups = {name: {"size": group.size} | pair_to_plain(*group[1:]) for name, group in self.groups.items()}
        return {"groups": groups}

    def take_totals(self) -> Totals:
        by_agent = self.agent_totals.tolist()
        self.agent_totals.zero_()
        return super().take_totals()._replace(by_agent=by_agent)


class Side(NamedTuple):
    """The agents of one policy."""

    ids: list[int]
    spaces: tuple[Space, Space]
    """The observation and action spaces of one agent."""
    frozen: bool


class Lineup(nn.Module):
    """Moves tensors between an env's [N, agents, ...] and each policy's [N × its agents, ...]."""

    def __init__(self, groups: Mapping[str, Group], sides: dict[str, Side]) -> None:
        super().__init__()
        self.sides, self.tags, self.joint_spaces = sides, list(sides), _joint_spaces(groups)
        self.groups = dict(groups)
        self._counts = [len(side.ids) for side in sides.values()]
        self._widths = [observation_size(side.spaces[0]) for side in sides.values()]
        order = [agent for side in sides.values() for agent in side.ids]
        self.order = constant(order)
        self.places = constant(np.argsort(order))

    def take(self, joint: Tensor, index: int) -> Tensor:
        """Select the agents of the policy at `index`: [N, agents, ...] -> [N × its agents, ...]."""
        return joint.index_select(1, self.order.split(self._counts)[index]).flatten(0, 1)

    def observations(self, joint: Tensor, index: int) -> Tensor:
        """Select the observations of the policy at `index`, without their padding."""
        return self.take(joint[..., : self._widths[index]], index)

    def masks(self, joint: Tensor | None, index: int) -> Tensor | None:
        """Select the action masks of the policy at `index`, without their padding. None if it has none."""
        width = mask_size(self.sides[self.tags[index]].spaces[1])
        return self.take(joint[..., :width], index) if joint is not None and width else None

    def join(self, actions: Sequence[Tensor]) -> Tensor:
        """Merge every policy's actions into the [N, agents, width] tensor that the env takes."""
        parts = [part.unflatten(0, (-1, count)) for part, count in zip(actions, self._counts, strict=True)]
        return _join(parts, self.joint_spaces[1].shape[1]).index_select(1, self.places)

    def mean(self, by_agent: Sequence[float], tag: str | None = None) -> float:
        """Average `by_agent` over the policy `tag`'s agents. With no tag, average the learning policies' means."""
        if tag is not None:
            return statistics.fmean(by_agent[agent] for agent in self.sides[tag].ids)
        learning = [tag for tag, side in self.sides.items() if not side.frozen] or self.tags
        return statistics.fmean(self.mean(by_agent, tag) for tag in learning)
