"""A task with a time limit, automatic resets and episode statistics."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.envs.actions import ChoiceActions, actions_for, is_discrete
from noeira_cli.envs.task import Simulator, Task, TaskMetrics, changing_only, fixed_buffers, is_built_in
from noeira_cli.errors import UsageError
from noeira_cli.spaces import batches
from noeira_cli.spaces.batches import assign, each, flatten
from noeira_cli.spaces.observations import mask_part
from noeira_cli.spaces.parts import groups_in, observation_size, pair_to_plain
from noeira_cli.system.graph_breaks import on_host
from noeira_cli.system.randomness import stream


class Step(NamedTuple):
    """The outcome of one step of every environment. For `ObservationGroups`, observations are dicts of tensors."""

    obs: Any
    """The observations to act on next. Where an episode just ended, they are the first of the new one."""
    final_obs: Any
    """The observations that the actions led to, from before any reset."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    diverged: Tensor
    """The simulation diverged. The step is marked truncated, has no reward, and is not used for training."""
    acted: Tensor | None = None
    """With many agents, [N, agents]: those that were in the game, whose actions counted."""
    left: Tensor | None = None
    """With many agents, [N, agents]: those that left the game at this step."""

    def endings(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the masks `terminated`, `done` and `valid` (usable for training), each shaped like the reward."""
        terminated, done, valid = self.terminated, self.terminated | self.truncated, ~self.diverged
        if self.acted is None or self.left is None:
            return terminated, done, valid
        return terminated[:, None] | self.left, done[:, None] | self.left | ~self.acted, valid[:, None] & self.acted


class Totals(NamedTuple):
    """Episode statistics, summed since the last `take_totals`. Episodes that diverged are left out."""

    reward: float
    episodes: float
    episode_return: float
    episode_length: float
    diverged: float
    by_agent: list[list[float]] | None = None
    """With many agents: each one's `reward`, and each one's `episode_return`."""

    @staticmethod
    def joined(parts: "Sequence[Totals]") -> "Totals":
        """Add up the totals of several batches of environments."""
        *scalars, by_agent = zip(*parts, strict=True)
        return Totals._make([*map(sum, scalars), None if by_agent[0] is None else np.sum(by_agent, axis=0).tolist()])


class Env(nn.Module):
    """`num_envs` environments. Observations are flat unless they are in groups. Actions are in the task's units."""

    obs: Any

    def __init__(
        self,
        task: Task,
        num_envs: int,
        max_episode_steps: int | None = None,
        joint_spaces: tuple[Space, Space] | None = None,
    ) -> None:
        super().__init__()
        for name in ("observation_space", "action_space"):
            if joint_spaces is None and not hasattr(task, name):
                raise UsageError(f"{type(task).__name__} must set self.{name}, a Gymnasium space, in __init__.")
        self.task, self.num_envs = task, num_envs
        self.max_episode_steps: int = max_episode_steps or task.max_episode_steps
        if not isinstance(self.max_episode_steps, int) or self.max_episode_steps < 1:
            raise UsageError(
                f"{type(task).__name__}.max_episode_steps must be a whole number above 0, "
                f"not {task.max_episode_steps}: evaluation needs every episode to end."
            )
        self.observation_space, self.action_space = joint_spaces or (task.observation_space, task.action_space)
        self.declared_space = self.observation_space
        """The space of what the task's `observe` returns, for one environment."""
        self.observation_size = observation_size(self.observation_space)
        self.discrete = is_discrete(self.action_space)
        self.reward_shape: tuple[int, ...] = (num_envs,)
        self.sampler = actions_for(self.action_space)
        self.traceable = not task.external
        """Whether `advance` may run inside a kernel."""
        self.eager_because: str | None = None
        """The fault that keeps a user's task out of kernels and graphs, if it has one."""
        self.unsaved_because = ""
        """What a warning has said of the task's state that no checkpoint holds."""
        self.recipe: dict[str, Any] | None = None
        """The `env` settings that `make_env` built it from, so that a checkpoint can build it again."""
        self._seed: int | None = None
        self._draws = 0
        self.observation_groups = groups_in(self.observation_space)
        blank = batches.allocate(self.observation_groups, num_envs) or torch.zeros(num_envs, self.observation_size)
        batches.register(self, "obs", blank)
        self.metric_sums = TaskMetrics(task, num_envs)
        self.masked = False
        """Whether it has action masks, and they are used."""
        if self.discrete:
            self._mask_part = mask_part(self.observation_space, self.action_space)
            self._find_masks(self._mask_part is not None, (num_envs, sum(self.sampler.choices)))
        self.episode_return = nn.Buffer(torch.zeros(num_envs, dtype=torch.float64))
        self.episode_length = nn.Buffer(torch.zeros(num_envs, dtype=torch.int64))
        self.totals = nn.Buffer(torch.zeros(len(Totals._fields) - 1, dtype=torch.float64))

    def _find_masks(self, observed: bool, shape: tuple[int, ...]) -> None:
        self.masked = observed or callable(getattr(self.task, "action_masks", None))
        if self.masked:
            self.final_mask = nn.Buffer(torch.ones(shape, dtype=torch.bool), persistent=False)
            """The action masks that go with the last step's `final_obs`."""

    @property
    def device(self) -> torch.device:
        """Where the task's tensors are. Native physics is always on the CPU."""
        return self.totals.device

    @property
    def simulator(self) -> Simulator:
        """What steps the task outside torch, or a stand-in that does nothing."""
        return self.task.find_simulator()

    def outside_tensors(self) -> list[dict[str, Any]]:
        """The simulator's tensors, which a trace must replace as it does buffers."""
        return self.simulator.traced_tensors()

    @torch.no_grad()
    def reset(self, seed: int | None = None) -> Any:
        """Start every episode afresh. A seed fixes these start states and all later ones."""
        if seed is not None or self._seed is None:
            self._seed, self._draws = secrets.randbits(63) if seed is None else seed, 0
        with self._own_stream(), fixed_buffers(self.task):
            self._reset_task(torch.ones(self.num_envs, dtype=torch.bool, device=self.device))
            assign(self.obs, self.observe())
        for counter in (self.episode_return, self.episode_length, self.totals, self.metric_sums.sums):
            counter.zero_()
        return each(torch.clone, self.obs)

    def step(self, action: Tensor) -> Step:
        """Step every environment, and reset those whose episode ends."""
        if self._seed is None:
            raise UsageError("Call env.reset() before env.step().")
        action = torch.as_tensor(action, device=self.device)
        shape = (self.num_envs, *(self.action_space.shape or ()))
        if action.shape != shape:
            raise UsageError(f"Actions must have shape {list(shape)}, not {list(action.shape)}.")
        with self._own_stream():
            step = self.advance(action.long() if self.discrete else action.float())
        self.simulator.check()
        return step

    @torch.no_grad()
    def advance(self, action: Tensor) -> Step:
        """Step as `step` does, for the training loop: it checks nothing, and uses the caller's random stream."""
        with fixed_buffers(self.task):
            reward, terminated, agents = self._apply_action(action)
            final_obs = self.observe()
            checksum = self._sum_with_previous(final_obs) + reward
            diverged = ~(checksum.sum(1) if agents else checksum).isfinite()
            if (reported := self.task.diverged()) is not None:
                diverged = diverged | reported
            broken = diverged[:, None] if agents else diverged
            reward = reward.float().masked_fill(broken, 0)
            final_obs = batches.where(broken, self.obs, final_obs)
            terminated = terminated.bool() & ~diverged

            self._count_reward(self.scored(reward, diverged))
            truncated = (self.episode_length.add_(1) >= self.max_episode_steps) | diverged
            if (reported := self.task.truncated()) is not None:
                truncated = truncated | reported
            done = terminated | truncated
            self.metric_sums.count_step(self.task, diverged, done)
            if self.masked:
                self.final_mask.copy_(self._masks_for(final_obs))
        assign(self.obs, final_obs)
        if self.traceable or not done.is_cpu:
            self._restart(done, diverged)
        else:  # on the host, checking `done` is free and most steps reset nothing
            on_host(self._restart_if_any, done, diverged)
        return Step(each(torch.clone, self.obs), final_obs, reward, terminated, truncated, diverged, **agents)

    def scored(self, reward: Tensor, diverged: Tensor) -> Tensor:
        """What the last step, whose reward for learning was `reward`, adds to the reported returns."""
        own = self.task.unwrapped_reward()
        return reward if own is None else own.float().masked_fill(batches.leading(diverged, own), 0)

    def action_masks(self) -> Tensor | None:
        """Which choices are legal now, [N, choices], with a MultiDiscrete's side by side. None if it has no masks."""
        return self._masks_for(self.obs) if self.masked else None

    def _masks_for(self, obs: Any) -> Tensor:
        """The masks of the task's present state, whose observations are `obs`."""
        if (part := self._mask_part) is not None:
            return obs[part.name].flatten(1) != 0 if self.observation_groups else obs[:, part.columns] != 0
        return self._checked_masks(self.task.action_masks(), self.final_mask.shape)

    def _checked_masks(self, masks: Any, shape: tuple[int, ...]) -> Tensor:
        """Return what the task's `action_masks()` gave as booleans, if it has the right shape."""
        if not isinstance(masks, Tensor) or masks.shape != shape:
            found = f"shape {list(masks.shape)}" if isinstance(masks, Tensor) else f"a {type(masks).__name__}"
            raise UsageError(
                f"{type(self.task).__name__}.action_masks() must give a tensor of shape {list(shape)}, not {found}. "
                "If it has another purpose, add trainer.action_masks=false."
            )
        return masks != 0

    def random_action(self) -> Tensor:
        """Sample uniform legal actions, in the form that `step` takes."""
        if isinstance(self.sampler, ChoiceActions) and (mask := self.action_masks()) is not None:
            return self.sampler(self.sampler.random_legal(mask))
        return self.sampler(self.sampler.random(self.num_envs))

    def close(self) -> None:
        """Close the Gymnasium or PettingZoo environments behind it, and end their workers."""
        self.simulator.close()

    def for_task(self, action: Tensor) -> Any:
        """Convert actions from the form that `step` takes to the form that the task's own `step` takes."""
        return action

    def observe(self) -> Any:
        """The task's present observations: flattened, or each group in its dtype."""
        seen: Any = self.task.observe()
        groups = {group.name: seen[group.name].to(getattr(torch, group.dtype)) for group in self.observation_groups}
        return groups or flatten(self.observation_space, seen)

    def observe_only(self, mask: Tensor) -> Any:
        """As `observe`, but what that writes to the buffers of the environments outside `mask` is undone.

        So each environment is observed once after a step and once after a reset, whenever the others end.
        """
        with changing_only(self.task, mask):
            return each(torch.clone, self.observe())

    @torch.no_grad()
    def set_state(self, qpos: Tensor, qvel: Tensor) -> Any:
        """Put a MuJoCo task in these states, [N, nq] and [N, nv]. Returns the observations."""
        if self._seed is None:
            self.reset()
        self.simulator.set_state(*(torch.as_tensor(part, device=self.device) for part in (qpos, qvel)))
        assign(self.obs, self.observe())
        return each(torch.clone, self.obs)

    def adopt(self, trained: Mapping[str, Any]) -> None:
        """Before an evaluation, copy the task's shared state from the state dict of the task that was trained."""
        own, names = dict((*self.task.named_parameters(), *self.task.named_buffers())), self.task.shared_state_names()
        fitting = [name for name, tensor in own.items() if name in trained and trained[name].shape == tensor.shape]
        for name in fitting if names is None else names:
            if name not in fitting:
                raise UsageError(
                    f"{type(self.task).__name__}.shared_state_names() names {name!r}, which is not a saved buffer or "
                    "parameter with one shape for any num_envs."
                )
            own[name].detach().copy_(trained[name])

    def describe(self) -> dict[str, Any]:
        """Return what is needed to rebuild or deploy a policy, as plain data: spaces, time limit and hardware."""
        described = self._described_spaces() | {"max_episode_steps": self.max_episode_steps} | self.task.hardware()
        return described | {"masked": True} if self.masked else described

    def _described_spaces(self) -> dict[str, Any]:
        return pair_to_plain(self.observation_space, self.action_space)

    def take_totals(self) -> Totals:
        """Read the episode statistics from the device, and reset them to zero."""
        totals = Totals(*self.totals.tolist())
        self.totals.zero_()
        return totals

    def _sum_with_previous(self, obs: Any) -> Any:
        """Sum each row of `obs` and of the previous observation. The result is finite only if both are."""
        if isinstance(obs, Tensor):
            return (obs + self.obs).sum(-1)
        floats = [part + self.obs[name] for name, part in obs.items() if part.is_floating_point()]
        return sum(part.reshape(self.num_envs, -1).sum(1) for part in floats)

    def _apply_action(self, action: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Step the task, and return the reward, the terminations, and any further fields of the `Step`."""
        reward, terminated = self.task.step(action)
        return reward, terminated, {}

    def _count_reward(self, reward: Tensor) -> None:
        self.episode_return.add_(reward)
        self.totals[0].add_(reward.sum())

    def _restart_if_any(self, done: Tensor, diverged: Tensor) -> None:
        if np.count_nonzero(done.numpy()):  # in a fraction of the time of torch's `any`
            self._restart(done, diverged)

    @torch.no_grad()
    def _restart(self, done: Tensor, diverged: Tensor) -> None:
        with fixed_buffers(self.task):
            self._end_episodes(done, diverged)
            if is_built_in(self.task):  # its `observe` changes nothing
                assign(self.obs, self.observe())
                return
        assign(self.obs, batches.where(done, self.observe_only(done), self.obs))

    def _end_episodes(self, done: Tensor, diverged: Tensor) -> None:
        counted = (done & ~diverged).double()
        columns = [counted, counted * self.episode_return, counted * self.episode_length, diverged.double()]
        self.totals[1:].add_(torch.stack(columns).sum(1))
        self.episode_return.masked_fill_(done, 0)
        self.episode_length.masked_fill_(done, 0)
        self._reset_task(done)

    def _reset_task(self, mask: Tensor) -> None:
        self.simulator.before_reset(mask)
        self.task.reset(mask)

    def _own_stream(self) -> AbstractContextManager[None]:
        assert self._seed is not None
        self._draws += 1
        return stream(self._seed, "env", self._draws, self.device)
