"""Any robot, learning to move along +x."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli.envs.metrics import StepValues
from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.physics.models import control_inputs, control_owners
from noeira_cli.envs.tasks.runners import between
from noeira_cli.errors import UsageError
from noeira_cli.ranges import Count, Interval, NonNegative, Positive

CONTROL_PERIOD = 0.02
SERVO_SCALE = 0.5


class Locomotion(MujocoTask):
    """The robot is the tree with the most joints. Its home is the keyframe `home`, or the first."""

    centre: Tensor
    radius: Tensor
    observed: Tensor
    up: Tensor

    def __init__(
        self,
        num_envs: int,
        model: str,
        frame_skip: Count | None,
        action_scale: Positive | Sequence[Positive] | None,
        forward_reward_weight: float,
        ctrl_cost_weight: float,
        healthy_reward: float,
        healthy_z_range: Interval | None,
        healthy_tilt: Positive,
        terminate_when_unhealthy: bool,
        reset_noise_scale: NonNegative,
    ) -> None:
        super().__init__(num_envs, model, 1, ("xpos", "xmat"), reset_noise_scale)
        self.frame_skip = frame_skip or max(1, round(CONTROL_PERIOD / self.dt))
        self.forward_reward_weight, self.ctrl_cost_weight = forward_reward_weight, ctrl_cost_weight
        self.healthy_reward, self.terminate_when_unhealthy = healthy_reward, terminate_when_unhealthy
        self.min_uprightness = math.cos(healthy_tilt) if healthy_tilt < math.pi else -math.inf
        self._reward_terms = StepValues(["reward_forward", "reward_ctrl", "reward_survive"], num_envs)

        self.root, floor_coordinates = _root(self.model)
        home = _home(self.model)
        self.init_qpos.copy_(torch.tensor(home.qpos))
        height = float(home.xpos[self.root, 2])
        automatic = (0.3 * height, 2.0 * height) if height > 0.01 else (-math.inf, math.inf)
        self.healthy_z_range = healthy_z_range or automatic
        if not self.healthy_z_range[0] < height < self.healthy_z_range[1] and terminate_when_unhealthy:
            raise UsageError(
                f"The robot starts at height {height:.3g}, outside env.healthy_z_range={list(self.healthy_z_range)}, "
                "so every episode would end at once. Widen the range."
            )

        centre, radius = _action_range(self.model, home, action_scale)
        self.action_space = Box((centre - radius).astype(np.float32), (centre + radius).astype(np.float32))
        constants = {
            "centre": torch.tensor(centre),
            "radius": torch.tensor(radius),
            "observed": torch.tensor([index for index in range(self.model.nq) if index not in floor_coordinates]),
            "up": torch.tensor(home.xmat[self.root, 6:]),  # the world's z axis, as the robot at home sees it
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def observe(self) -> Tensor:
        physics = self.physics
        return torch.cat([physics.qpos.index_select(1, self.observed), physics.qvel, physics.act], dim=1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        before = self.physics.xpos[:, self.root, 0].clone()
        self.simulate(action)
        x, _, height = self.physics.xpos[:, self.root].unbind(1)
        uprightness = (self.physics.xmat[:, self.root, 6:] * self.up).sum(1)
        healthy = between(height, self.healthy_z_range) & (uprightness > self.min_uprightness)
        effort = ((action - self.centre) / self.radius).square().mean(1)
        forward, control = self.forward_reward_weight * (x - before) / self.dt, -self.ctrl_cost_weight * effort
        bonus = self.healthy_reward * healthy
        self._reward_terms.write({"reward_forward": forward, "reward_ctrl": control, "reward_survive": bonus})
        return forward + control + bonus, ~healthy & self.terminate_when_unhealthy

    def metrics(self) -> dict[str, Tensor]:
        """The terms of the reward."""
        return self._reward_terms.read()


def _root(model: mujoco.MjModel) -> tuple[int, list[int]]:
    """Find the robot's main body, and the entries of qpos that only give its horizontal position."""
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
        name = model.body(body).name or f"number {body}"
        raise UsageError(f"The robot cannot travel: give its main body ({name}) a <freejoint/> or a slide joint.")
    return body, coordinates


def _home(model: mujoco.MjModel) -> mujoco.MjData:
    data = mujoco.MjData(model)
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, data, max(mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home"), 0))
    mujoco.mj_fwdPosition(model, data)
    return data


def _action_range(
    model: mujoco.MjModel, home: mujoco.MjData, scale: float | Sequence[float] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the actions' centres and radii. Motors centre on mid-range, and position servos on the home pose."""
    low, high = model.actuator_ctrlrange.T
    gain, stiffness = model.actuator_gainprm[:, 0], -model.actuator_biasprm[:, 1]
    servo = (model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE) & (stiffness > 0) & np.isclose(gain, stiffness)
    servo &= model.actuator_dyntype != mujoco.mjtDyn.mjDYN_INTEGRATOR
    owners, is_pid = control_owners(model), model.actuator_gaintype == mujoco.mjtGain.mjGAIN_PID
    inputs = np.array(control_inputs(model))
    servo = np.where(inputs == "", servo[owners], is_pid[owners] & (inputs == "pos"))
    holding = home.ctrl if home.ctrl.any() else home.actuator_length[model.actuator_outadr[owners]]
    if isinstance(scale, Sequence) and len(scale) != model.nu:
        raise UsageError(f"env.action_scale has {len(scale)} entries, but the model has {model.nu} controls.")
    scales = np.where(servo, SERVO_SCALE, 1.0) if scale is None else np.asarray(scale)
    return np.where(servo, holding.clip(low, high), (low + high) / 2), scales * (high - low) / 2
