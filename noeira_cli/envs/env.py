"""A task with a time limit, automatic resets and episode statistics."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from noeira_cli.envs import spaces
from noeira_cli.envs.task import Task
from noeira_cli.errors import UsageError
from noeira_cli.randomness import stream


class Step(NamedTuple):
    """The outcome of one step of every environment."""

    obs: Tensor
    """What to act on next: the start of a new episode where one just ended."""
    final_obs: Tensor
    """What the action led to, from before any reset."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    diverged: Tensor
    """The simulation broke down. The step is marked truncated, has no reward, and is not data."""


class Totals(NamedTuple):
    """Sums since they were last taken. Episodes that diverged are left out."""

    reward: float
    episodes: float
    episode_return: float
    episode_length: float
    diverged: float


class Env(nn.Module):
    """`num_envs` environments. Observations are flat, and actions are in the task's units."""

    obs: Tensor
    episode_return: Tensor
    episode_length: Tensor
    totals: Tensor

    def __init__(self, task: Task, num_envs: int, max_episode_steps: int | None = None) -> None:
        super().__init__()
        for name in ("observation_space", "action_space"):
            if not hasattr(task, name):
                raise UsageError(f"{type(task).__name__} must set self.{name}, a Gymnasium space, in __init__.")
        self.task, self.num_envs = task, num_envs
        self.max_episode_steps = max_episode_steps or task.max_episode_steps
        if not isinstance(self.max_episode_steps, int) or self.max_episode_steps < 1:
            raise UsageError(
                f"{type(task).__name__}.max_episode_steps must be a whole number above 0, "
                f"not {task.max_episode_steps}: evaluation needs every episode to end."
            )
        self.observation_space, self.action_space = task.observation_space, task.action_space
        self.observation_size = spaces.observation_size(task.observation_space)
        self.discrete = spaces.is_discrete(task.action_space)
        self.traceable = not task.external
        """Whether `advance` may run inside a kernel."""
        self.recipe: dict[str, Any] | None = None
        """The `env` settings that `make_env` built it from, so that a checkpoint can build it again."""
        self._seed: int | None = None
        self._draws = 0
        self.register_buffer("obs", torch.zeros(num_envs, self.observation_size))
        self.register_buffer("episode_return", torch.zeros(num_envs, dtype=torch.float64))
        self.register_buffer("episode_length", torch.zeros(num_envs, dtype=torch.int64))
        self.register_buffer("totals", torch.zeros(len(Totals._fields), dtype=torch.float64))

    @property
    def device(self) -> torch.device:
        """Where the task's tensors are. Native physics is always on the CPU."""
        return self.obs.device

    @torch.no_grad()
    def reset(self, seed: int | None = None) -> Tensor:
        """Start every episode afresh. A seed fixes these start states and all later ones."""
        if seed is not None or self._seed is None:
            self._seed, self._draws = secrets.randbits(63) if seed is None else seed, 0
        with self._own_stream(), _fixed_buffers(self.task):
            self.task.reset(torch.ones(self.num_envs, dtype=torch.bool, device=self.device))
            self.obs.copy_(self._observe())
        for counter in (self.episode_return, self.episode_length, self.totals):
            counter.zero_()
        return self.obs.clone()

    def step(self, action: Tensor) -> Step:
        """Step every environment, and reset those whose episode ends."""
        if self._seed is None:
            raise UsageError("Call env.reset() before env.step().")
        action = torch.as_tensor(action, device=self.device)
        shape = (self.num_envs, *(self.action_space.shape or ()))
        if action.shape != shape:
            raise UsageError(f"Actions must have shape {list(shape)}, not {list(action.shape)}.")
        with self._own_stream():
            return self.advance(action.long() if self.discrete else action.float())

    @torch.no_grad()
    def advance(self, action: Tensor) -> Step:
        """`step` for the training loop: no checks, and it draws from the caller's random stream."""
        with _fixed_buffers(self.task):
            reward, terminated = self.task.step(action)
            final_obs = self._observe()
            diverged = ~((final_obs + self.obs).sum(1) + reward).isfinite()
            if (reported := self.task.diverged()) is not None:
                diverged = diverged | reported
            reward = reward.float().masked_fill(diverged, 0)
            final_obs = torch.where(diverged.unsqueeze(1), self.obs, final_obs)
            terminated = terminated.bool() & ~diverged

            self.episode_return.add_(reward)
            truncated = (self.episode_length.add_(1) >= self.max_episode_steps) | diverged
            if (reported := self.task.truncated()) is not None:
                truncated = truncated | reported
            done = terminated | truncated
            self.totals[0].add_(reward.sum())

            # On the host, looking is free and most steps reset nothing. A device never looks.
            if self.traceable or not done.is_cpu or done.any():
                self._end_episodes(done, diverged)
                self.obs.copy_(self._observe())
            else:
                self.obs.copy_(final_obs)
        return Step(self.obs.clone(), final_obs, reward, terminated, truncated, diverged)

    @torch.no_grad()
    def set_state(self, qpos: Tensor, qvel: Tensor) -> Tensor:
        """Put a MuJoCo task in these states, [N, nq] and [N, nv]. Returns the observations."""
        from noeira_cli.envs.mujoco_task import MujocoTask

        if not isinstance(self.task, MujocoTask):
            raise UsageError(f"set_state needs a MuJoCo task, and {type(self.task).__name__} is not one.")
        physics = self.task.physics
        qpos, qvel = torch.as_tensor(qpos, device=self.device), torch.as_tensor(qvel, device=self.device)
        for name, given, field in (("qpos", qpos, physics.qpos), ("qvel", qvel, physics.qvel)):
            if given.shape != field.shape:
                raise UsageError(f"{name} must have shape {list(field.shape)}, not {list(given.shape)}.")
        if self._seed is None:
            self.reset()
        physics.set_state(torch.ones(self.num_envs, dtype=torch.bool, device=self.device), qpos, qvel)
        return self.obs.copy_(self._observe()).clone()

    def adopt(self, trained: Mapping[str, Any]) -> None:
        """Before an evaluation, take what a trained task's copies share, such as a map that it drew.

        `trained` is that task's state dict. Whatever has the same shape here is taken.
        """
        for name, tensor in (*self.task.named_parameters(), *self.task.named_buffers()):
            if name in trained and trained[name].shape == tensor.shape:
                tensor.detach().copy_(trained[name])

    def take_totals(self) -> Totals:
        """Read the statistics from the device and start them again."""
        totals = Totals(*self.totals.tolist())
        self.totals.zero_()
        return totals

    def _end_episodes(self, done: Tensor, diverged: Tensor) -> None:
        counted = (done & ~diverged).double()
        columns = [counted, counted * self.episode_return, counted * self.episode_length, diverged.double()]
        self.totals[1:].add_(torch.stack(columns).sum(1))
        self.episode_return.masked_fill_(done, 0)
        self.episode_length.masked_fill_(done, 0)
        self.task.reset(done)

    def _observe(self) -> Tensor:
        return spaces.flatten(self.observation_space, self.task.observe())

    def _own_stream(self) -> AbstractContextManager[None]:
        assert self._seed is not None
        self._draws += 1
        return stream(self._seed, "env", self._draws, self.device)


@contextmanager
def _fixed_buffers(task: Task) -> Iterator[None]:
    """Let a task write `self.x = new`: the value is moved into the old buffer, which kernels hold."""
    before = [(module._buffers, name, tensor) for module in task.modules() for name, tensor in module._buffers.items()]
    yield
    rebound = [
        (buffers, name, old, new.clone())
        for buffers, name, old in before
        if old is not None and (new := buffers[name]) is not None and new is not old
    ]
    for buffers, name, old, new in rebound:
        if new.shape != old.shape or (new.is_floating_point() and not old.is_floating_point()):
            raise UsageError(
                f"{type(task).__name__} replaced its buffer {name!r} ({old.dtype}, shape {list(old.shape)}) with "
                f"{new.dtype}, shape {list(new.shape)}. Register it with the shape and dtype that it keeps."
            )
        buffers[name] = old.copy_(new)
