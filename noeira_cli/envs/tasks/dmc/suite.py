"""The suite's domains: first those that are mounted on the world, and then those that travel."""

import math
from typing import ClassVar

import mujoco
import torch
from torch import Tensor

from noeira_cli.envs.physics.base import Physics
from noeira_cli.envs.tasks.dmc.domain import XZ, Domain, Starts, X, Z, bell, clear_arena, economy, in_frame, ramp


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
            self.target_marker = "site"

    def start(self, starts: Starts) -> None:
        starts.repeat_until_clear(starts.randomise_joints)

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
    target_marker = "geom"

    def edit(self, spec: mujoco.MjSpec) -> None:
        spec.geom("target").size[0] = 0.05 if self.task == "easy" else 0.015

    def draw_target(self) -> Tensor:
        angle, radius = self.uniform(0, 2 * math.pi), self.uniform(0.05, 0.2)
        height = torch.full_like(angle, float(self.model.geom("target").pos[Z]))
        return torch.stack([radius * angle.sin(), radius * angle.cos(), height], dim=1)

    def observe(self, physics: Physics) -> list[Tensor]:
        return [physics.qpos, self._gap(physics), physics.qvel]

    def reward(self, physics: Physics) -> Tensor:
        radii = sum(float(self.model.geom(name).size[0]) for name in ("target", "finger"))
        return self._gap(physics).norm(dim=1) <= radii

    def _gap(self, physics: Physics) -> Tensor:
        return (self.target - physics.geom_xpos[:, self.model.geom("finger").id])[:, :Z]


class Cheetah(Domain):
    """Run at 10 m/s, in a plane."""

    name, tasks, fields = "cheetah", ("run",), ("sensordata",)

    def start(self, starts: Starts) -> None:
        starts.randomise_joints(unlimited=False)
        starts.settle(200)

    def observe(self, physics: Physics) -> list[Tensor]:
        return [physics.qpos[:, 1:], physics.qvel]

    def reward(self, physics: Physics) -> Tensor:
        return ramp(10 - self.sensors(physics, "torso_subtreelinvel")[:, X], 10)


class Hopper(Domain):
    """Stand on one leg, or hop at 2 m/s."""

    name, tasks, fields, substeps = "hopper", ("stand", "hop"), ("xipos", "sensordata"), 4

    def observe(self, physics: Physics) -> list[Tensor]:
        return [physics.qpos[:, 1:], physics.qvel, self.sensors(physics, "touch_toe", "touch_heel").log1p()]

    def reward(self, physics: Physics) -> Tensor:
        torso, foot = (physics.xipos[:, self.model.body(name).id, Z] for name in ("torso", "foot"))
        standing, speed = torso - foot >= 0.6, self.sensors(physics, "torso_subtreelinvel")[:, X]
        return standing * (economy(physics) if self.task == "stand" else ramp(2 - speed, 2))


class Walker(Domain):
    """Get up on two legs, in a plane, and stand or move."""

    speeds: ClassVar[dict[str, float]] = {"stand": 0, "walk": 1, "run": 8}
    name, tasks, fields, substeps = "walker", tuple(speeds), ("xpos", "xmat", "sensordata"), 10

    def observe(self, physics: Physics) -> list[Tensor]:
        return [physics.xmat[:, 1:, :3][..., XZ], self.position(physics, "torso")[:, Z], physics.qvel]

    def reward(self, physics: Physics) -> Tensor:
        tall = bell(1.2 - self.position(physics, "torso")[:, Z], 0.6)
        standing = (6 * tall + 1 + self.rotation(physics, "torso")[:, Z, Z]) / 8
        if not (wanted := self.speeds[self.task]):
            return standing
        return standing * (1 + 5 * ramp(wanted - self.sensors(physics, "torso_subtreelinvel")[:, X], wanted)) / 6


class Fish(Domain):
    """Swim to a target."""

    name, tasks, fields, substeps = "fish", ("swim",), ("xmat", "geom_xpos", "geom_xmat"), 10
    target_marker = "geom"

    def edit(self, spec: mujoco.MjSpec) -> None:
        for geom in spec.geoms:  # contacts are off anyway, but MJX would refuse these shapes' collisions
            geom.contype = geom.conaffinity = 0

    def start(self, starts: Starts) -> None:
        starts.orient(starts.normal(4))
        starts.qpos[:, 7:] = starts.uniform(-0.2, 0.2, self.model.nq - 7)

    def draw_target(self) -> Tensor:
        return torch.stack([self.uniform(-0.4, 0.4), self.uniform(-0.4, 0.4), self.uniform(0.1, 0.3)], dim=1)

    def observe(self, physics: Physics) -> list[Tensor]:
        return [physics.qpos[:, 7:], self.rotation(physics, "torso")[:, Z, Z], self._gap(physics), physics.qvel]

    def reward(self, physics: Physics) -> Tensor:
        radii = sum(float(self.model.geom(name).size[0]) for name in ("mouth", "target"))
        near = bell(self._gap(physics).norm(dim=1) - radii, 2 * radii)
        return (14 * near + 1 + self.rotation(physics, "torso")[:, Z, Z]) / 16

    def _gap(self, physics: Physics) -> Tensor:
        mouth = self.model.geom("mouth").id
        return in_frame(self.target - physics.geom_xpos[:, mouth], physics.geom_xmat[:, mouth].unflatten(1, (3, 3)))


class Humanoid(Domain):
    """Get up from any pose, and stand or move in any direction."""

    speeds: ClassVar[dict[str, float]] = {"stand": 0, "walk": 1, "run": 10}
    name, tasks, fields, substeps = "humanoid", tuple(speeds), ("xpos", "xmat", "sensordata"), 5

    def start(self, starts: Starts) -> None:
        def tumble() -> None:
            starts.orient(starts.uniform(0, 1, 4))  # not uniform over rotations, but it is what dm_control draws
            starts.randomise_joints()

        starts.repeat_until_clear(tumble)

    def observe(self, physics: Physics) -> list[Tensor]:
        torso, axes = self.position(physics, "torso"), self.rotation(physics, "torso")
        limbs = ("left_hand", "left_foot", "right_hand", "right_foot")
        return [
            physics.qpos[:, 7:],
            self.position(physics, "head")[:, Z],
            *(in_frame(self.position(physics, limb) - torso, axes) for limb in limbs),
            axes[:, Z],
            self.sensors(physics, "torso_subtreelinvel"),
            physics.qvel,
        ]

    def reward(self, physics: Physics) -> Tensor:
        tall = bell(1.4 - self.position(physics, "head")[:, Z], 0.35)
        standing = tall * ramp(0.9 - self.rotation(physics, "torso")[:, Z, Z], 1.9) * economy(physics)
        velocity = self.sensors(physics, "torso_subtreelinvel")[:, :Z]
        if not (wanted := self.speeds[self.task]):
            return standing * bell(velocity.abs(), 2).mean(1)
        return standing * (1 + 5 * ramp(wanted - velocity.norm(dim=1), wanted)) / 6


class Quadruped(Domain):
    """Turn the right way up, and move forwards."""

    speeds: ClassVar[dict[str, float]] = {"walk": 0.5, "run": 5}
    name, tasks, fields, substeps = "quadruped", tuple(speeds), ("xmat", "sensordata"), 4

    def edit(self, spec: mujoco.MjSpec) -> None:
        rangefinders = [sensor for sensor in spec.sensors if sensor.type == mujoco.mjtSensor.mjSENS_RANGEFINDER]
        clear_arena(spec, 20 * self.speeds[self.task], [*rangefinders, spec.site("target"), spec.geom("terrain")])

    def start(self, starts: Starts) -> None:
        starts.orient(starts.normal(4))
        starts.qpos[:, Z] = -0.01
        starts.repeat_until_clear(lambda: starts.qpos[:, Z].add_(0.01))

    def observe(self, physics: Physics) -> list[Tensor]:
        toes = ("front_left", "front_right", "back_right", "back_left")
        loads = self.sensors(physics, *(f"{kind}_toe_{toe}" for kind in ("force", "torque") for toe in toes))
        return [
            physics.qpos[:, 7:],
            physics.qvel[:, 6:],
            physics.act,
            self.sensors(physics, "velocimeter"),
            self.rotation(physics, "torso")[:, Z, Z],
            self.sensors(physics, "imu_accel", "imu_gyro"),
            loads.asinh(),
        ]

    def reward(self, physics: Physics) -> Tensor:
        wanted, upright = self.speeds[self.task], ramp(1 - self.rotation(physics, "torso")[:, Z, Z], 2)
        return upright * ramp(wanted - self.sensors(physics, "velocimeter")[:, X], 2 * wanted)


class Dog(Domain):
    """Stand, or move forwards, with a dog's skeleton."""

    speeds: ClassVar[dict[str, float]] = {"stand": 0, "walk": 1, "trot": 3, "run": 9}
    name, tasks, fields, substeps = "dog", tuple(speeds), ("xpos", "xmat", "sensordata"), 3

    def __init__(self, task: str, num_envs: int) -> None:
        super().__init__(task, num_envs)
        at_rest = mujoco.MjData(self.model)
        mujoco.mj_kinematics(self.model, at_rest)
        self.heights = {body: 0.9 * float(at_rest.body(body).xpos[Z]) for body in ("torso", "pelvis")}
        self.weight = float(-self.model.opt.gravity[Z] * self.model.body("torso").subtreemass[0])

    def edit(self, spec: mujoco.MjSpec) -> None:
        unused = [spec.camera("ball"), spec.camera("head"), spec.geom("target")]
        clear_arena(spec, 15 * max(1, self.speeds[self.task]), unused)

    def start(self, starts: Starts) -> None:
        half_turn = starts.uniform(0, math.pi)
        starts.orient(torch.stack([half_turn.cos(), 0 * half_turn, 0 * half_turn, half_turn.sin()], dim=1))
        starts.qvel[:, [0, 1, 5]] = 2 * starts.normal(3)
        low, high = self.model.actuator_ctrlrange.T
        starts.act[:] = starts.uniform(low, high, self.model.na)

    def observe(self, physics: Physics) -> list[Tensor]:
        inertial, feet = ("accelerometer", "velocimeter", "gyro"), ("foot_L", "foot_R", "hand_L", "hand_R")
        return [
            physics.qpos[:, 7:],
            physics.qvel[:, 6:],
            *(self.position(physics, body)[:, Z] for body in self.heights),
            self._up(physics),
            self._velocity(physics),
            self.sensors(physics, *inertial, *feet),
            self._touch(physics),
            physics.act,
        ]

    def reward(self, physics: Physics) -> Tensor:
        cosine = math.cos(math.radians(30))
        reward = ramp(cosine - self._up(physics)[..., Z], 1 + cosine).prod(1)
        reward = reward * ramp(self.weight - self._touch(physics).sum(1), 10 * self.weight)
        for body, height in self.heights.items():
            reward = reward * bell(height - self.position(physics, body)[:, Z], height)
        if not (wanted := self.speeds[self.task]):
            return reward
        speed = self._velocity(physics)[:, X]
        return reward * (1 + 4 * ramp((wanted - speed).maximum(speed - 2 * wanted), wanted)) / 5

    def _up(self, physics: Physics) -> Tensor:
        """The world's vertical in the axes of the skull, the torso and the pelvis: [num_envs, 3, 3]."""
        return torch.stack([self.rotation(physics, body)[:, Z] for body in ("skull", "torso", "pelvis")], dim=1)

    def _velocity(self, physics: Physics) -> Tensor:
        return in_frame(self.sensors(physics, "torso_linvel"), self.rotation(physics, "torso"))

    def _touch(self, physics: Physics) -> Tensor:
        return self.sensors(physics, "palm_L", "palm_R", "sole_L", "sole_R")


IDS = {f"{domain.name}-{task}": domain for domain in Domain.__subclasses__() for task in domain.tasks}
