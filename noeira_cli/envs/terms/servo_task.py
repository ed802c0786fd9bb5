"""The base class of robot tasks whose actions move position servos, with the terms that all of those have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.actions import box_within
from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.physics.models import part_names
from noeira_cli.envs.robots.rig import ByJoint, Servos, by_joint, joints_named
from noeira_cli.envs.task import constant
from noeira_cli.envs.terms.disturbances import ActionDelay
from noeira_cli.envs.terms.task import RobotTask
from noeira_cli.errors import UsageError

ActionMode = Literal["target", "change"]


@dataclass(frozen=True)
class JointState:
    """The joints that the policy drives, with environments on axis 0. Held joints are left out."""

    joint_offsets: Tensor
    """From the home pose."""
    joint_speeds: Tensor
    joint_excess: Tensor
    """How far each joint is outside the middle 95% of its range."""
    torques: Tensor
    last_action: Tensor
    """The latest targets, less the home pose."""
    action_change: Tensor
    """Each servo's target less its previous one."""


class ServoTask(RobotTask):
    """An action is each servo's target, or a change of it. A subclass calls `drive` before `assemble`."""

    reserved_keys = (*MujocoTask.reserved_keys, "preset")
    delay: ActionDelay

    def drive(
        self,
        servos: Servos,
        home: np.ndarray,
        mode: ActionMode,
        scale: ByJoint,
        usual_scale: float,
        hold: Sequence[str] | None,
        gripper_scale: float | None = None,
    ) -> None:
        """Give the policy the `servos` that `hold` does not name. `home` is the model's whole `ctrl` at home.

        With `gripper_scale`, a last action stands for the gripper's opening, from 0 to 1, which is 1 at home.
        """
        names = [part_names(self.model)["joints"][joint] for joint in servos.joints]
        held = np.any([joints_named("env.hold", part, names) for part in hold or ()] or [[False] * len(names)], axis=0)
        if held.all():
            raise UsageError("env.hold names every joint, so the policy would have nothing to move. Name fewer.")
        self.servos, self.driven, self.action_mode = servos, np.flatnonzero(~held), mode
        controls, joints = (np.array(each)[self.driven] for each in (servos.controls, servos.joints))
        scales = by_joint("action_scale", scale, names, np.full(len(names), usual_scale))[self.driven]
        centre, (low, high) = home[controls], servos.limits[self.driven].T
        margin = np.where(np.isfinite(high - low), 0.025 * (high - low), 0)
        self.soft_limits = constant([low + margin, high - margin], torch.float32)
        self.home_pose = constant(centre, torch.float32)
        if gripper_scale is not None:
            opening = 1, 0, 1, gripper_scale if mode == "change" else 1
            centre, low, high, scales = map(np.append, (centre, low, high, scales), opening)
        if mode == "change":
            self.action_space = box_within(-scales, scales)
        else:
            self.action_space = box_within(np.maximum(centre - scales, low), np.minimum(centre + scales, high))
        self._target_limits, self._home_ctrl = np.stack([low, high], axis=1), home
        self.home_targets = constant(centre, torch.float32)
        self.reach = constant([low - centre, high - centre], torch.float32)
        self.home_ctrl = constant(home, torch.float32)
        # For each control, its place among the targets followed by the controls at home.
        sources = len(centre) + np.arange(self.model.nu)
        sources[controls] = np.arange(len(controls))
        self.ctrl_sources = constant(sources, torch.int64)
        self.joint_qpos = constant(self.model.jnt_qposadr[joints], torch.int64)
        self.joint_dofs = constant(self.model.jnt_dofadr[joints], torch.int64)
        self.action_change: Tensor = nn.Buffer(torch.zeros(self.num_envs, len(centre)))
        self._delays = self._delays or (0.0, 0.0)  # its queue also remembers the last targets

    def actuate(self, action: Tensor) -> None:
        if self.action_mode == "change":
            offsets = torch.maximum(torch.minimum(self.delay.latest() + action, self.reach[1]), self.reach[0])
        else:
            offsets = action - self.home_targets
        self.action_change = offsets - self.delay.latest()
        self.simulate(self.controls_for(self.home_targets + self.delay(offsets)))

    def controls_for(self, targets: Tensor) -> Tensor:
        """The model's `ctrl` for these targets. Every other control stays at home."""
        return torch.cat([targets, self.home_ctrl.expand(self.num_envs, -1)], dim=1).index_select(1, self.ctrl_sources)

    def reset(self, mask: Tensor) -> None:
        super().reset(mask)
        self.action_change = self.action_change.masked_fill(mask[:, None], 0)
        if self.action_mode == "change":
            self.delay.queue = torch.where(mask[:, None, None], self.start_targets()[:, None], self.delay.queue)

    def start_targets(self) -> Tensor:
        """What the first changes are added to, less the home pose: the joints' present positions."""
        return self.physics.qpos.index_select(1, self.joint_qpos).float() - self.home_pose

    def measure_joints(self) -> dict[str, Tensor]:
        """The fields of `JointState`."""
        physics, (low, high) = self.physics, self.soft_limits
        positions = physics.qpos.index_select(1, self.joint_qpos).float()
        return {
            "joint_offsets": positions - self.home_pose,
            "joint_speeds": physics.qvel.index_select(1, self.joint_dofs).float(),
            "joint_excess": torch.maximum(low - positions, positions - high).clamp(min=0),
            "torques": physics.qfrc_actuator.index_select(1, self.joint_dofs).float(),
            "last_action": self.delay.latest(),
            "action_change": self.action_change,
        }

    def observe_joint_offsets(self, state: JointState) -> Tensor:
        """As encoders give them."""
        return state.joint_offsets

    def observe_joint_speeds(self, state: JointState) -> Tensor:
        """As encoders give them."""
        return state.joint_speeds

    def observe_last_action(self, state: JointState) -> Tensor:
        """The latest targets, less the home pose."""
        return state.last_action

    def reward_alive(self, state: JointState) -> Tensor:
        """1 at every step."""
        return torch.ones_like(state.joint_offsets[:, 0])

    def reward_pose(self, state: JointState) -> Tensor:
        """1 in the home pose."""
        return torch.exp(-8 * state.joint_offsets.square().mean(1))

    def reward_stray(self, state: JointState) -> Tensor:
        """The squared offsets from the home pose. Unlike `pose`, it grows steeper with distance."""
        return state.joint_offsets.square().sum(1)

    def reward_action_rate(self, state: JointState) -> Tensor:
        """The squared change in the servos' targets."""
        return state.action_change.square().sum(1)

    def reward_torque(self, state: JointState) -> Tensor:
        """The squared torques."""
        return state.torques.square().sum(1)

    def reward_joint_limits(self, state: JointState) -> Tensor:
        """How far the joints are into the ends of their ranges."""
        return state.joint_excess.sum(1)

    def describe_servos(self) -> list[str]:
        """Lines that say what the servos are, and which keys change them."""

        def span(values: np.ndarray) -> str:
            return " to ".join(dict.fromkeys(f"{value:.4g}" for value in (values.min(), values.max())))

        servos, held = self.servos, len(self.servos.joints) - len(self.driven)
        line = f"servos: {len(servos.joints)}, with kp {span(servos.kp)} and kd {span(servos.kd)} (env.kp, env.kd)"
        line += f"; {len(servos.replaced)} replace actuators of another kind" * bool(servos.replaced)
        line += f"; {held} are held at home (env.hold)" * bool(held)
        return [line, f"physics: {self.frame_skip} steps of {1e3 * self.model.opt.timestep:.3g} ms (env.timestep)"]

    def hardware(self) -> dict[str, Any]:
        servos, names = self.servos, np.array(part_names(self.model)["joints"])
        per_joint = {
            "joints": names[servos.joints],
            "home_pose": self._home_ctrl[servos.controls],
            "kp": servos.kp,
            "kd": servos.kd,
            "joint_damping": self.model.dof_damping[self.model.jnt_dofadr[servos.joints]],
            "torque_limits": _finite_or_none(servos.torque_limits),
        }
        robot: dict[str, Any] = {key: values[self.driven].tolist() for key, values in per_joint.items()}
        robot["held"] = {key: np.delete(values, self.driven, axis=0).tolist() for key, values in per_joint.items()}
        limits = _finite_or_none(self._target_limits).tolist()
        robot |= {"action_mode": self.action_mode, "target_limits": limits, "start_qpos": self.init_qpos.tolist()}
        described = super().hardware()
        described["actuators"] = [described["actuators"][servos.controls[servo]] for servo in self.driven]
        return described | {"control_limits": limits if self.action_mode == "target" else None, "robot": robot}


def _finite_or_none(values: np.ndarray) -> np.ndarray:
    """JSON has no infinity."""
    return np.where(np.isfinite(values), values, np.array(None))
