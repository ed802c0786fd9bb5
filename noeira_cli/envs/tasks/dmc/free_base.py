"""The domains that travel: cheetah, dog, fish, hopper, humanoid, quadruped and walker."""

import math
from typing import ClassVar

import mujoco
import torch
from torch import Tensor

from noeira_cli.envs.physics.base import Physics
from noeira_cli.envs.tasks.dmc.domain import XZ, Domain, X, Z, bell, economy, in_frame, ramp
from noeira_cli.envs.tasks.dmc.starts import Starts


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

    def edit(self, spec: mujoco.MjSpec) -> None:
        for geom in spec.geoms:  # contacts are off anyway, but MJX would refuse these shapes' collisions
            geom.contype = geom.conaffinity = 0

    def start(self, starts: Starts) -> None:
        starts.orient(starts.normal(4))
        starts.qpos[:, 7:] = starts.uniform(-0.2, 0.2, self.model.nq - 7)

    def target_marker(self) -> str | None:
        return "geom"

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
        _clear_arena(spec, 20 * self.speeds[self.task], [*rangefinders, spec.site("target"), spec.geom("terrain")])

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
        _clear_arena(spec, 15 * max(1, self.speeds[self.task]), unused)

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


def _clear_arena(spec: mujoco.MjSpec, floor_size: float, unused: list[object]) -> None:
    """Remove the walls, the ball and the `unused` parts, which only other tasks need."""
    for part in [*unused, spec.body("ball"), *(spec.geom(f"wall_{side}") for side in ("px", "nx", "py", "ny"))]:
        spec.delete(part)
    spec.geom("floor").size[:2] = floor_size
