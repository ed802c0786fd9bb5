"""Gymnasium's locomotion tasks: a reward for speed along x and for staying healthy, minus a control cost."""

import copy
import math
from typing import ClassVar

import mujoco
import torch
from torch import Tensor

from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.physics.backends import Backend
from noeira_cli.envs.physics.models import gymnasium_model
from noeira_cli.envs.task import StepValues
from noeira_cli.errors import log
from noeira_cli.settings import Count, Limits, NonNegative


class Runner(MujocoTask):
    """The base class of these tasks. Each one's weights and ranges are in its YAML file."""

    xml: ClassVar[str]
    fields: ClassVar[tuple[str, ...]] = ()
    hidden_positions: ClassVar[int] = 1
    """How many leading entries of qpos give the body's horizontal position. They are not observed."""
    gaussian_start_velocity: ClassVar[bool] = False

    def __init__(
        self,
        num_envs: int,
        frame_skip: Count,
        forward_reward_weight: float,
        ctrl_cost_weight: float,
        reset_noise_scale: NonNegative,
        terminate_when_unhealthy: bool,
        contact_cost_weight: float = 0.0,
        healthy_reward: float = 0.0,
        healthy_z_range: Limits = (-math.inf, math.inf),
        healthy_angle_range: Limits = (-math.inf, math.inf),
    ) -> None:
        super().__init__(num_envs, gymnasium_model(self.xml), frame_skip, self.fields, reset_noise_scale)
        self.forward_reward_weight, self.ctrl_cost_weight = forward_reward_weight, ctrl_cost_weight
        self.contact_cost_weight, self.healthy_reward = contact_cost_weight, healthy_reward
        self.healthy_z_range, self.healthy_angle_range = healthy_z_range, healthy_angle_range
        self.terminate_when_unhealthy = terminate_when_unhealthy
        optional = {"reward_contact": contact_cost_weight, "reward_survive": healthy_reward}
        names = ["reward_forward", "reward_ctrl", *(name for name, weight in optional.items() if weight)]
        self._reward_terms = StepValues(names, num_envs)

    def start_state(self) -> tuple[Tensor, Tensor]:
        noise = self.normal if self.gaussian_start_velocity else self.uniform
        return self.init_qpos + self.uniform(self.model.nq), noise(self.model.nv)

    def observe(self) -> Tensor:
        return torch.cat([self.physics.qpos[:, self.hidden_positions :], *self.senses()], dim=1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        before = self.position().clone()
        self.simulate(action)
        forward, cost = (self.position() - before) * (self.forward_reward_weight / self.dt), self.cost(action)
        healthy = self.healthy()
        bonus = self.healthy_reward * self.earns_bonus(healthy)
        terms = {"reward_forward": forward, "reward_ctrl": -cost, "reward_survive": bonus}
        if "reward_contact" in self._reward_terms.names:
            control = Runner.cost(self, action)
            terms |= {"reward_ctrl": -control, "reward_contact": control - cost}
        self._reward_terms.write(terms)
        return forward - cost + bonus, ~healthy & self.terminate_when_unhealthy

    def metrics(self) -> dict[str, Tensor]:
        """The terms of the reward, under the names that Gymnasium's `info` gives them."""
        return self._reward_terms.read()

    def position(self) -> Tensor:
        """Return the body's x coordinate."""
        return self.physics.qpos[:, 0]

    def senses(self) -> list[Tensor]:
        """Return the parts of an observation that follow the joint positions."""
        return [self.physics.qvel]

    def cost(self, action: Tensor) -> Tensor:
        """Return the cost that is subtracted from the step's reward."""
        return self.ctrl_cost_weight * action.square().sum(1)

    def healthy(self) -> Tensor:
        """Whether the body is still up."""
        return torch.ones(self.num_envs, dtype=torch.bool, device=self.physics.device)

    def earns_bonus(self, healthy: Tensor) -> Tensor:
        """Return a mask of the copies that get `healthy_reward`."""
        return healthy


def between(value: Tensor, interval: Limits) -> Tensor:
    """Return where `value` is strictly inside `interval`."""
    return (value > interval[0]) & (value < interval[1])


class HalfCheetah(Runner):
    """HalfCheetah-v5."""

    xml = "half_cheetah.xml"
    gaussian_start_velocity = True


class Swimmer(Runner):
    """Swimmer-v5."""

    xml = "swimmer.xml"
    hidden_positions = 2


class Walker2d(Runner):
    """Walker2d-v5."""

    xml = "walker2d_v5.xml"

    def senses(self) -> list[Tensor]:
        return [self.physics.qvel.clamp(-10, 10)]

    def healthy(self) -> Tensor:
        qpos = self.physics.qpos
        return between(qpos[:, 1], self.healthy_z_range) & between(qpos[:, 2], self.healthy_angle_range)


class Hopper(Walker2d):
    """Hopper-v5."""

    xml = "hopper.xml"

    def healthy(self) -> Tensor:
        state = torch.cat([self.physics.qpos[:, 2:], self.physics.qvel], dim=1)
        return super().healthy() & (state.abs() < 100).all(1)


class Ant(Runner):
    """Ant-v5."""

    xml = "ant.xml"
    fields = ("xpos", "cfrc_ext")
    hidden_positions = 2
    gaussian_start_velocity = True

    def position(self) -> Tensor:
        return self.physics.xpos[:, 1, 0]

    def senses(self) -> list[Tensor]:
        return [self.physics.qvel, self.physics.cfrc_ext[:, 1:].clamp(-1, 1).flatten(1)]

    def cost(self, action: Tensor) -> Tensor:
        contact = self.physics.cfrc_ext.clamp(-1, 1).square().sum((1, 2))
        return super().cost(action) + self.contact_cost_weight * contact

    def healthy(self) -> Tensor:
        height = self.physics.qpos[:, 2]
        return (height >= self.healthy_z_range[0]) & (height <= self.healthy_z_range[1])


class Humanoid(Runner):
    """Humanoid-v5: 348 observations."""

    xml = "humanoid.xml"
    fields = ("subtree_com", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
    hidden_positions = 2
    first_body: ClassVar[int] = 1
    first_actuated: ClassVar[int] = 6

    def model_for(self, backend: Backend) -> mujoco.MjModel:
        """Back ends on a GPU have no PGS solver. On this model, Newton's has been measured to give the same steps."""
        if not backend.on_device or self.model.opt.solver != mujoco.mjtSolver.mjSOL_PGS:
            return self.model
        log.warning(f"{backend.title} lacks the PGS solver that Humanoid's model asks for, so it uses Newton's.")
        model = copy.copy(self.model)
        model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
        return model

    def position(self) -> Tensor:
        return self.physics.subtree_com[:, 1, 0]

    def senses(self) -> list[Tensor]:
        physics, bodies = self.physics, slice(self.first_body, None)
        return [
            physics.qvel,
            physics.cinert[:, bodies].flatten(1),
            physics.cvel[:, bodies].flatten(1),
            physics.qfrc_actuator[:, self.first_actuated :],
            physics.cfrc_ext[:, bodies].flatten(1),
        ]

    def cost(self, action: Tensor) -> Tensor:
        contact = self.contact_cost_weight * self.physics.cfrc_ext.square().sum((1, 2))
        return super().cost(action) + contact.clamp(max=10)

    def healthy(self) -> Tensor:
        return between(self.physics.qpos[:, 2], self.healthy_z_range)


class HumanoidV4(Humanoid):
    """Humanoid-v4: 376 observations, no contact cost, and the healthy reward is given on the terminal step too."""

    first_body = 0
    first_actuated = 0

    def earns_bonus(self, healthy: Tensor) -> Tensor:
        return healthy | self.terminate_when_unhealthy
