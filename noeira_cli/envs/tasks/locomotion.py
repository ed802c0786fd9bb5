"""Any robot, learning to move forward."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from noeira_cli.envs.actions import box_within
from noeira_cli.envs.physics.models import control_inputs, control_owners, quiet
from noeira_cli.envs.robots.robot import SETTLE_SECONDS, Direction, Robot, height_of
from noeira_cli.envs.robots.tree import BALL, FREE, HINGE, Tree, name_of
from noeira_cli.envs.task import Scene, constant
from noeira_cli.envs.tasks.runners import between
from noeira_cli.envs.terms.task import RobotTask
from noeira_cli.errors import UsageError, log
from noeira_cli.settings import Count, Limits, Positive, Varying

CONTROL_PERIOD = 0.02
SERVO_SCALE = 0.5
_QPOS_WIDTHS = {FREE: 7, BALL: 4}
_Scale = Positive | Sequence[Positive] | None


class Stride(NamedTuple):
    """The truth after a step, with environments on axis 0."""

    positions: Tensor
    """The robot's qpos without its place on the floor, and then the sines and cosines of its unlimited hinges."""
    speeds: Tensor
    forward_speed: Tensor
    action: Tensor
    """The last one, from the home action, scaled to ±1."""
    healthy: Tensor


class Locomotion(RobotTask):
    """`Robot` chooses its main body, home pose and forward direction.

    `version` 1 keeps the choices that older runs were trained with.
    """

    versioned = flat_observations = True

    def __init__(
        self,
        num_envs: int,
        model: str,
        frame_skip: Count | None,
        action_scale: _Scale,
        forward_reward_weight: Varying[float],
        ctrl_cost_weight: Varying[float],
        healthy_reward: Varying[float],
        healthy_z_range: Limits | None,
        healthy_tilt: Positive,
        terminate_when_unhealthy: bool,
        body: str | None = None,
        keyframe: str | None = None,
        forward: Direction | None = None,
        version: Literal[1, 2] = 2,
        **common: Any,
    ) -> None:
        super().__init__(num_envs, model, 1, ("xpos", "xmat"), **common)
        self.frame_skip = frame_skip or max(1, round(CONTROL_PERIOD / self.dt))
        self.dt *= self.frame_skip
        self.min_uprightness = math.cos(healthy_tilt) if healthy_tilt < math.pi else -math.inf
        if isinstance(action_scale, Sequence) and len(action_scale) != self.model.nu:
            raise UsageError(
                f"env.action_scale has {len(action_scale)} entries, but the model has {self.model.nu} controls."
            )
        if version == 1 and (body, keyframe, forward) != (None, None, None):
            raise UsageError("env.body, env.keyframe and env.forward need env.version=2, in a new run.")

        self.robot = Robot(self.model, body, keyframe, forward) if version == 2 else None
        if self.robot is None:
            self.root, observed = _v1_root(self.model)
            self.observed = constant(observed, torch.int64)
            start = _v1_home(self.model)
            height = start_height = float(start.xpos[self.root, 2])
            centre, radius = _v1_action_range(self.model, start, action_scale)
            self.action_space = Box((centre - radius).astype(np.float32), (centre + radius).astype(np.float32))
        else:
            self.root, start, height = self.robot.body, self.robot.home.start, self.robot.height
            start_height = height_of(start, self.robot.tree, self.robot.ground)
            low, high = _action_bounds(self.model, self.robot, action_scale)
            self.action_space, centre = box_within(low, high), self.robot.home.controls.home
            radius = np.maximum(high - centre, centre - low)
            self.heading = constant(self.robot.heading)
            self.footprint = constant(_footprint(self.model, self.robot))
            self.pushed_dofs = self.robot.tree.floor_dofs
            self._choose_observed(self.robot.tree)
        self.init_qpos.copy_(torch.tensor(start.qpos))
        self.centre = constant(centre)  # the home action, which costs nothing
        self.radius = constant(radius)
        self.up = constant(start.xmat[self.root, 6:])  # the world's z axis, as the robot at home sees it

        automatic = (0.3 * height, 2.0 * height) if height > 0.01 else (-math.inf, math.inf)
        self.healthy_z_range = healthy_z_range or automatic
        if not self.healthy_z_range[0] < start_height < self.healthy_z_range[1] and terminate_when_unhealthy:
            raise UsageError(
                f"The robot starts at height {start_height:.3g}, outside "
                f"env.healthy_z_range={list(self.healthy_z_range)}, so every episode would end at once. Widen it."
            )
        self.forward_speed: Tensor = nn.Buffer(torch.zeros(num_envs, dtype=torch.float64))
        self.scaled_action: Tensor = nn.Buffer(torch.zeros(num_envs, len(centre), dtype=torch.float64))
        observations = dict.fromkeys(["positions", "speeds", *["activations"] * bool(self.model.na)], "actor")
        rewards = {"forward": forward_reward_weight, "ctrl": ctrl_cost_weight, "survive": healthy_reward}
        self.assemble([], observations=observations, rewards=rewards, endings={"unhealthy": terminate_when_unhealthy})
        self._announce()

    def _choose_observed(self, tree: Tree) -> None:
        """The robot's own entries of qpos and qvel. Hinges that can turn for ever are listed apart, as `wheels`."""
        model, plain, wheels = self.model, [], []
        for joint in tree.joints:
            kind, address = int(model.jnt_type[joint]), int(model.jnt_qposadr[joint])
            if kind == HINGE and not model.jnt_limited[joint]:
                wheels.append(address)
            else:
                entries = range(address, address + _QPOS_WIDTHS.get(kind, 1))
                plain += [entry for entry in entries if entry not in tree.floor_qpos]
        self.observed = constant(plain, torch.int64)
        self.wheels = constant(wheels, torch.int64)
        self.observed_dofs = constant(np.flatnonzero(np.isin(model.dof_jntid, tree.joints)))
        self.lifted = constant([(address == tree.height_qpos) / tree.height_sign for address in plain])

    def start_episodes(self, mask: Tensor) -> None:
        if self.robot is not None:
            self.robot.start_actuators(self.physics, mask)
        self.forward_speed, self.scaled_action = (
            self.forward_speed.masked_fill(mask, 0),
            self.scaled_action.masked_fill(mask[:, None], 0),
        )

    def actuate(self, action: Tensor) -> None:
        before, offsets = self.physics.xpos[:, self.root].clone(), action - self.centre
        self.simulate(action if self.delay is None else self.centre + self.delay(offsets.float()))
        moved = self.physics.xpos[:, self.root] - before
        self.forward_speed = (moved[:, 0] if self.robot is None else (moved * self.heading).sum(1)) / self.dt
        self.scaled_action = offsets / self.radius

    def measure(self) -> Stride:
        physics = self.physics
        position, qpos, qvel = physics.xpos[:, self.root], physics.qpos.index_select(1, self.observed), physics.qvel
        if self.robot is not None:
            qpos = qpos - self.lifted * self.robot.ground(position)[:, None]
            angles = physics.qpos.index_select(1, self.wheels) if len(self.wheels) else qpos[:, :0]
            qpos, qvel = torch.cat([qpos, angles.sin(), angles.cos()], dim=1), qvel.index_select(1, self.observed_dofs)
        return Stride(
            qpos, qvel, self.forward_speed, self.scaled_action, self._is_healthy(position, physics.xmat[:, self.root])
        )

    def observe_positions(self, stride: Stride) -> Tensor:
        """With its height above the ground."""
        return stride.positions

    def observe_speeds(self, stride: Stride) -> Tensor:
        """The robot's qvel."""
        return stride.speeds

    def observe_activations(self, stride: Stride) -> Tensor:
        """The state of the actuators that have one."""
        return self.physics.act

    def reward_forward(self, stride: Stride) -> Tensor:
        """In m/s."""
        return stride.forward_speed

    def reward_ctrl(self, stride: Stride) -> Tensor:
        """Minus the actions' mean square."""
        return -stride.action.square().mean(1)

    def reward_survive(self, stride: Stride) -> Tensor:
        """1 while it is healthy."""
        return stride.healthy.float()

    def ending_unhealthy(self, stride: Stride) -> Tensor:
        """It has left `env.healthy_z_range`, or tilted beyond `env.healthy_tilt`."""
        return ~stride.healthy

    def _is_healthy(self, position: Tensor, orientation: Tensor) -> Tensor:
        upright = (orientation[:, 6:] * self.up).sum(1) > self.min_uprightness
        if self.robot is None:
            return upright & between(position[:, 2], self.healthy_z_range)
        # At the edge of a step, the robot may be standing on any of the ground that it covers.
        heights = position[:, 2:] - self.robot.ground(position[:, None] + self.footprint)
        return upright & between(heights, self.healthy_z_range).any(1)

    def hardware(self) -> dict[str, Any]:
        return super().hardware() | {"control_limits": self.model.actuator_ctrlrange.tolist()}

    def scene(self) -> Scene:
        return super().scene()._replace(follow=self.root)

    def _announce(self) -> None:
        if self.robot is None:
            log.info("robot: judged as in older runs (env.version=1). For a new run, use env.version=2")
            return
        servos, (low, high) = int(self.robot.home.controls.is_servo.sum()), self.healthy_z_range
        for line in self.robot.choices():
            log.info(line)
        log.info(f"healthy: {low:.3g} to {high:.3g} m above the ground (env.healthy_z_range)")
        log.info(f"controls: {servos} servos about the home pose, {self.model.nu - servos} others about 0")
        if "unhealthy" in self.ending_terms:
            self._try_home_action(self.robot)

    def _try_home_action(self, robot: Robot) -> None:
        data = copy.copy(robot.home.start)
        for count in range(1, round(SETTLE_SECONDS / self.dt) + 1):
            with quiet():
                mujoco.mj_step(self.model, data, self.frame_skip)
            if not self._is_healthy(*(self.up.new_tensor(part[None, self.root]) for part in (data.xpos, data.xmat))):
                log.warning(
                    f"The home action ends an episode after {count} steps, so this robot must learn to stay up. If it "
                    "should stand by itself, check env.keyframe, env.healthy_z_range and its actuators' gains."
                )
                return


def _action_bounds(model: mujoco.MjModel, robot: Robot, scale: _Scale) -> tuple[np.ndarray, np.ndarray]:
    """A servo reaches equally far each way from home, and any other control keeps its range's shape about 0."""
    (low, high), (is_servo, home, *_) = model.actuator_ctrlrange.T, robot.home.controls
    scales = np.where(is_servo, SERVO_SCALE, 1.0) if scale is None else np.asarray(scale)
    down, up = (scales * np.where(is_servo, (high - low) / 2, reach) for reach in (home - low, high - home))
    return np.maximum(home - down, low), np.minimum(home + up, high)


def _footprint(model: mujoco.MjModel, robot: Robot) -> np.ndarray:
    """The offsets from the main body at which to look for ground: under it, and as far as it reaches on four sides."""
    if not robot.ground.mapped:
        return np.zeros((1, 3))
    start, own = robot.home.start, np.isin(model.geom_bodyid, robot.tree.bodies)
    distances = np.linalg.norm((start.geom_xpos[own] - start.xpos[robot.body])[:, :2], axis=1) + model.geom_rbound[own]
    reach = distances.max(initial=0) + robot.ground.cell
    return reach * np.array([[0.0, 0, 0], [1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])


# The choices of `env.version=1` follow. Stored runs were trained with them, so they must not change.


def _v1_root(model: mujoco.MjModel) -> tuple[int, list[int]]:
    """Find the robot's main body, and the entries of qpos to observe: all but its horizontal position."""
    trees = model.body_rootid[model.jnt_bodyid]
    body = int(model.jnt_bodyid[trees == np.bincount(trees).argmax()][0]) if model.njnt else 0
    coordinates: list[int] = []
    for joint in np.flatnonzero(model.jnt_bodyid == body):
        address = int(model.jnt_qposadr[joint])
        if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
            coordinates += [address, address + 1]
            if model.opt.gravity.any() and not (model.body_weldid[model.geom_bodyid] == 0).any():
                raise UsageError("The model has no floor. Add a plane to its worldbody, or give its scene.xml.")
        elif model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE and abs(model.jnt_axis[joint, 2]) < 0.5:
            coordinates.append(address)
    if not coordinates:
        name = name_of(model, "body", body)
        raise UsageError(f"The robot cannot travel: give its main body ({name}) a <freejoint/> or a slide joint.")
    return body, [index for index in range(model.nq) if index not in coordinates]


def _v1_home(model: mujoco.MjModel) -> mujoco.MjData:
    data = mujoco.MjData(model)
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, data, max(mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home"), 0))
    mujoco.mj_fwdPosition(model, data)
    return data


def _v1_action_range(model: mujoco.MjModel, home: mujoco.MjData, scale: _Scale) -> tuple[np.ndarray, np.ndarray]:
    """Return the actions' centres and radii. Motors centre on mid-range, and position servos on the home pose."""
    low, high = model.actuator_ctrlrange.T
    gain, stiffness = model.actuator_gainprm[:, 0], -model.actuator_biasprm[:, 1]
    servo = (model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE) & (stiffness > 0) & np.isclose(gain, stiffness)
    servo &= model.actuator_dyntype != mujoco.mjtDyn.mjDYN_INTEGRATOR
    owners, is_pid = control_owners(model), model.actuator_gaintype == mujoco.mjtGain.mjGAIN_PID
    inputs = np.array(control_inputs(model))
    servo = np.where(inputs == "", servo[owners], is_pid[owners] & (inputs == "pos"))
    holding = home.ctrl if home.ctrl.any() else home.actuator_length[model.actuator_outadr[owners]]
    scales = np.where(servo, SERVO_SCALE, 1.0) if scale is None else np.asarray(scale)
    return np.where(servo, holding.clip(low, high), (low + high) / 2), scales * (high - low) / 2
