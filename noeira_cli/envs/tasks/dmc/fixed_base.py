"""The domains that are mounted on the world: acrobot, ball_in_cup, cartpole, finger, pendulum and reacher."""

import math

import mujoco
import torch
from torch import Tensor

from noeira_cli.envs.physics.base import Physics
from noeira_cli.envs.tasks.dmc.domain import XZ, Domain, X, Z, bell, economy
from noeira_cli.envs.tasks.dmc.starts import Starts


class Acrobot(Domain):
    """Swing a double pendulum's tip up to a target, with a motor at the elbow only."""

    name, tasks, fields = "acrobot", ("swingup",), ("xmat", "site_xpos")

    def observe(self, physics: Physics) -> list[Tensor]:
        arms = torch.stack([self.rotation(physics, arm)[..., Z] for arm in ("upper_arm", "lower_arm")], dim=1)
        return [arms[..., X], arms[..., Z], physics.qvel]

    def reward(self, physics: Physics) -> Tensor:
        target, tip = self.model.site("target"), self.model.site("tip")
        distance = (physics.site_xpos[:, target.id] - physics.site_xpos[:, tip.id]).norm(dim=1)
        return bell(distance - float(target.size[0]), 1)


class BallInCup(Domain):
    """Catch a ball on a string."""

    name, tasks, fields, substeps = "ball_in_cup", ("catch",), ("xpos", "site_xpos"), 10

    def start(self, starts: Starts) -> None:
        def place_ball() -> None:
            starts.qpos[:, 2], starts.qpos[:, 3] = starts.uniform(-0.2, 0.2), starts.uniform(0.2, 0.5)

        starts.repeat_until_clear(place_ball)

    def observe(self, physics: Physics) -> list[Tensor]:
        return [physics.qpos, physics.qvel]

    def reward(self, physics: Physics) -> Tensor:
        cup = self.model.site("target")
        gap = (physics.site_xpos[:, cup.id] - self.position(physics, "ball")).abs()
        room = (cup.size - self.model.geom("ball").size[0]).tolist()
        return (gap[:, X] < room[X]) & (gap[:, Z] < room[Z])


class Cartpole(Domain):
    """Balance a pole on a cart, from upright or from hanging."""

    name, tasks, fields = "cartpole", ("balance", "balance_sparse", "swingup", "swingup_sparse"), ("xmat",)

    def start(self, starts: Starts) -> None:
        if self.task.startswith("swingup"):
            starts.qpos[:, 0], starts.qpos[:, 1] = 0.01 * starts.normal(), math.pi + 0.01 * starts.normal()
        else:
            starts.qpos[:, 0], starts.qpos[:, 1] = starts.uniform(-0.1, 0.1), starts.uniform(-0.034, 0.034)
        starts.qvel[:] = 0.01 * starts.normal(2)

    def observe(self, physics: Physics) -> list[Tensor]:
        pole = self.rotation(physics, "pole_1")[..., Z]
        return [physics.qpos[:, 0], pole[:, Z], pole[:, X], physics.qvel]

    def reward(self, physics: Physics) -> Tensor:
        off_centre, cosine = physics.qpos[:, 0].abs(), self.rotation(physics, "pole_1")[:, Z, Z]
        if self.task.endswith("sparse"):
            return (off_centre <= 0.25) & (cosine >= 0.995)
        centred, slow = bell(off_centre, 2), bell(physics.qvel[:, 1].abs(), 5)
        return (1 + cosine) * (1 + centred) * (1 + slow) / 8 * economy(physics)


class Finger(Domain):
    """Spin a body on a hinge, or turn its tip to a target."""

    name, tasks, fields, substeps = "finger", ("spin", "turn_easy", "turn_hard"), ("sensordata",), 2

    def edit(self, spec: mujoco.MjSpec) -> None:
        if self.task == "spin":
            spec.joint("hinge").damping[0] = 0.03
            spec.site("target").rgba[3] = spec.site("tip").rgba[3] = 0
        else:
            spec.site("target").size[0] = 0.07 if self.task == "turn_easy" else 0.03

    def start(self, starts: Starts) -> None:
        starts.repeat_until_clear(starts.randomise_joints)

    def target_marker(self) -> str | None:
        return None if self.task == "spin" else "site"

    def draw_target(self) -> Tensor:
        angle, radius = self.uniform(-math.pi, math.pi), float(self.model.geom("cap1").size.sum())
        x, y, z = self.model.body("spinner").pos.tolist()
        return torch.stack([x + radius * angle.sin(), torch.full_like(angle, y), z + radius * angle.cos()], dim=1)

    def observe(self, physics: Physics) -> list[Tensor]:
        hinge = self.sensors(physics, "spinner")
        tip, touch = self.sensors(physics, "tip") - hinge, self.sensors(physics, "touchtop", "touchbottom")
        parts = [physics.qpos[:, :2], tip[:, XZ], physics.qvel, touch.log1p()]
        return parts if self.task == "spin" else [*parts, (self.target - hinge)[:, XZ], self._miss(physics)]

    def reward(self, physics: Physics) -> Tensor:
        return physics.qvel[:, 2] <= -15 if self.task == "spin" else self._miss(physics) <= 0

    def _miss(self, physics: Physics) -> Tensor:
        gap = self.target - self.sensors(physics, "tip")
        return gap[:, XZ].norm(dim=1) - float(self.model.site("target").size[0])


class Pendulum(Domain):
    """Swing a pendulum up with a weak motor, and hold it within 8°."""

    name, tasks, fields = "pendulum", ("swingup",), ("xmat",)

    def observe(self, physics: Physics) -> list[Tensor]:
        pole = self.rotation(physics, "pole")[..., Z]
        return [pole[:, Z], pole[:, X], physics.qvel]

    def reward(self, physics: Physics) -> Tensor:
        return self.rotation(physics, "pole")[:, Z, Z] >= math.cos(math.radians(8))


class Reacher(Domain):
    """Touch a target with a two-link arm."""

    name, tasks, fields = "reacher", ("easy", "hard"), ("geom_xpos",)

    def edit(self, spec: mujoco.MjSpec) -> None:
        spec.geom("target").size[0] = 0.05 if self.task == "easy" else 0.015

    def target_marker(self) -> str | None:
        return "geom"

    def draw_target(self) -> Tensor:
        angle, radius = self.uniform(0, 2 * math.pi), self.uniform(0.05, 0.2)
        height = torch.full_like(angle, float(self.model.geom("target").pos[Z]))
        return torch.stack([radius * angle.sin(), radius * angle.cos(), height], dim=1)

    def observe(self, physics: Physics) -> list[Tensor]:
        return [physics.qpos, self._gap(physics), physics.qvel]

    def reward(self, physics: Physics) -> Tensor:
        return self._gap(physics).norm(dim=1) <= sum(
            float(self.model.geom(one).size[0]) for one in ("target", "finger")
        )

    def _gap(self, physics: Physics) -> Tensor:
        return (self.target - physics.geom_xpos[:, self.model.geom("finger").id])[:, :Z]
