"""Gymnasium's fixed-base MuJoCo tasks: the reacher and the two inverted pendulums."""

import math

import torch
from torch import Tensor

from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.physics.models import gymnasium_model
from noeira_cli.settings import Count, NonNegative


class Reacher(MujocoTask):
    """Reacher-v5. It has no unhealthy state, so `terminate_when_unhealthy` changes nothing."""

    def __init__(
        self,
        num_envs: int,
        frame_skip: Count,
        reward_dist_weight: float,
        reward_control_weight: float,
        terminate_when_unhealthy: bool,
    ) -> None:
        super().__init__(num_envs, gymnasium_model("reacher.xml"), frame_skip, ("xpos",))
        self.reward_dist_weight, self.reward_control_weight = reward_dist_weight, reward_control_weight
        self.fingertip, self.target = self.model.body("fingertip").id, self.model.body("target").id

    def start_state(self) -> tuple[Tensor, Tensor]:
        # Uniform over a disc, without the rejection loop that would read the device.
        radius, angle = 0.2 * self.uniform(1, 1.0).abs().sqrt(), self.uniform(1, math.pi)
        qpos = [self.init_qpos[:2] + self.uniform(2, 0.1), radius * angle.cos(), radius * angle.sin()]
        spin = self.uniform(2, 0.005)
        return torch.cat(qpos, dim=1), torch.cat([spin, torch.zeros_like(spin)], dim=1)

    def observe(self) -> Tensor:
        angles, goal = self.physics.qpos.split(2, dim=1)
        return torch.cat([angles.cos(), angles.sin(), goal, self.physics.qvel[:, :2], self._gap()[:, :2]], dim=1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        self.simulate(action)
        cost = self.reward_dist_weight * self._gap().norm(dim=1) + self.reward_control_weight * action.square().sum(1)
        return -cost, torch.zeros_like(cost, dtype=torch.bool)

    def _gap(self) -> Tensor:
        return self.physics.xpos[:, self.fingertip] - self.physics.xpos[:, self.target]


class InvertedPendulum(MujocoTask):
    """InvertedPendulum-v5."""

    def __init__(
        self, num_envs: int, frame_skip: Count, reset_noise_scale: NonNegative, terminate_when_unhealthy: bool
    ) -> None:
        super().__init__(num_envs, gymnasium_model("inverted_pendulum.xml"), frame_skip, (), reset_noise_scale)
        self.terminate_when_unhealthy = terminate_when_unhealthy

    def observe(self) -> Tensor:
        return torch.cat([self.physics.qpos, self.physics.qvel], dim=1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        self.simulate(action)
        healthy = self.physics.qpos[:, 1].abs() <= 0.2
        return healthy.float(), ~healthy & self.terminate_when_unhealthy


class InvertedDoublePendulum(MujocoTask):
    """InvertedDoublePendulum-v5."""

    def __init__(
        self,
        num_envs: int,
        frame_skip: Count,
        healthy_reward: float,
        reset_noise_scale: NonNegative,
        terminate_when_unhealthy: bool,
    ) -> None:
        model = gymnasium_model("inverted_double_pendulum.xml")
        super().__init__(num_envs, model, frame_skip, ("site_xpos", "qfrc_constraint"), reset_noise_scale)
        self.healthy_reward, self.terminate_when_unhealthy = healthy_reward, terminate_when_unhealthy

    def start_state(self) -> tuple[Tensor, Tensor]:
        return self.init_qpos + self.uniform(self.model.nq), self.normal(self.model.nv)

    def observe(self) -> Tensor:
        physics = self.physics
        cart, angles = physics.qpos[:, :1], physics.qpos[:, 1:]
        clipped = torch.cat([physics.qvel, physics.qfrc_constraint[:, :1]], dim=1).clamp(-10, 10)
        return torch.cat([cart, angles.sin(), angles.cos(), clipped], dim=1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        self.simulate(action)
        x, _, height = self.physics.site_xpos[:, 0].unbind(1)
        _, lower, upper = self.physics.qvel.unbind(1)
        cost = 0.01 * x.square() + (height - 2).square() + 1e-3 * lower.square() + 5e-3 * upper.square()
        healthy = height > 1
        return self.healthy_reward * healthy - cost, ~healthy & self.terminate_when_unhealthy
