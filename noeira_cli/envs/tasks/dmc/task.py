"""`env=dmc`: runs any of the suite's tasks, on either physics back end."""

import copy
import math

import mujoco
import torch
from torch import Tensor, nn

from noeira_cli.envs.mujoco_task import MujocoSimulator, MujocoTask
from noeira_cli.envs.physics.backends import Backend
from noeira_cli.envs.task import Scene
from noeira_cli.envs.tasks.dmc.domain import Starts
from noeira_cli.envs.tasks.dmc.suite import (
    IDS,
)
from noeira_cli.errors import UsageError, suggest
from noeira_cli.settings import Count
from noeira_cli.spaces.batches import leading
from noeira_cli.system.randomness import stream

CONTROL_STEPS = 1_000
POOL_SIZE = 1_024
"""A back end on the device cannot search for a start state, so it picks one of this many, drawn before the run."""


class DeepMindControl(MujocoTask):
    """The task DOMAIN-TASK. A step holds its action for `action_repeat` control steps, and sums their rewards."""

    def __init__(self, num_envs: int, id: str, action_repeat: Count = 1) -> None:
        if id not in IDS:
            raise UsageError(f"env=dmc has no task {id!r}. {suggest(id, IDS, 'env.id=')}")
        domain = IDS[id](id.partition("-")[2], num_envs)
        super().__init__(num_envs, domain.model, domain.substeps * action_repeat, domain.fields)
        self.domain, self.action_repeat = domain, action_repeat
        self.max_episode_steps = math.ceil(CONTROL_STEPS / action_repeat)
        self.physics.fields_are_current = True
        self.pool, self._pool_seed = nn.Module(), int(torch.randint(2**31, ()))
        self._shown: tuple[list[float], mujoco.MjModel] = [], self.model
        """The first environment's target, and a model that shows it."""

    def find_simulator(self) -> MujocoSimulator:
        return _Simulator(self, self.domain.substeps)

    def reset(self, mask: Tensor) -> None:
        if self.physics_backend.on_device:
            picks = torch.randint(POOL_SIZE, mask.shape, device=mask.device)
            for name, values in self.pool.named_buffers():
                field = self.physics.tensors[name]
                field.copy_(torch.where(leading(mask, field), values[picks], field))
        elif mask.any():
            for name, values in self._draw_starts(int(mask.sum())).items():
                self.physics.tensors[name][mask] = values
        if self.domain.target_marker:
            self.domain.target.copy_(torch.where(mask[:, None], self.domain.draw_target(), self.domain.target))

    def _draw_starts(self, count: int) -> dict[str, Tensor]:
        starts = Starts(self.model, count, self.domain.fields)
        self.domain.start(starts)
        return starts.finished()

    def observe(self) -> Tensor:
        return torch.cat([part.reshape(self.num_envs, -1) for part in self.domain.observe(self.physics)], dim=1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        reward, diverged = torch.zeros_like(action[:, 0]), torch.zeros_like(self.physics.diverged)
        for _ in range(self.action_repeat):
            self.physics.step(action, self.domain.substeps)
            reward, diverged = reward + self.domain.reward(self.physics), diverged | self.physics.diverged
        self.physics.diverged.copy_(diverged)  # each control step has replaced it
        return reward, torch.zeros_like(diverged)

    def shared_state_names(self) -> tuple[str, ...]:
        return ()

    def scene(self) -> Scene:
        if (marker := self.domain.target_marker) and (target := self.domain.target[0].tolist()) != self._shown[0]:
            self._shown = target, copy.copy(self.model)
            getattr(self._shown[1], marker)("target").pos[:] = target
        return super().scene()._replace(model=self._shown[1])


class _Simulator(MujocoSimulator):
    task: DeepMindControl

    def place_on(self, device: torch.device, backend: Backend) -> None:
        super().place_on(device, backend)
        task = self.task
        task.pool = nn.Module()
        if backend.on_device:
            with stream(task._pool_seed, "starts"):
                for name, values in task._draw_starts(POOL_SIZE).items():
                    task.pool.register_buffer(name, values.to(task.physics.qpos), persistent=False)

    def set_state(self, qpos: Tensor, qvel: Tensor) -> None:
        super().set_state(qpos, qvel)
        starts = Starts(self.task.model, self.task.num_envs, self.task.domain.fields)
        starts.qpos[:], starts.qvel[:] = qpos.cpu(), qvel.cpu()
        for name, values in starts.finished().items():
            self.task.physics.tensors[name].copy_(values)
