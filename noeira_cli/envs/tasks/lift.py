"""An arm that picks up a cube and holds it at a goal."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.physics.models import quiet
from noeira_cli.envs.robots.arm import reach_down_to
from noeira_cli.envs.robots.tree import FREE, find_named, name_of
from noeira_cli.envs.task import constant
from noeira_cli.envs.tasks.reach import SOLID, Reach, Reaching, nearness
from noeira_cli.errors import UsageError
from noeira_cli.settings import Fraction, Positive, Span, Varying

CUBE = "noeira_cube"
_EASY_STARTS, _CLOSING_SECONDS, _GRIPPER_SCALE = 192, 0.3, 0.5


@dataclass(frozen=True)
class Lifting(Reaching):
    """`goal_offset` is from the object. The last column of `last_action` and `action_change` is the gripper's."""

    opening: Tensor
    """The gripper's, from 0 to 1."""
    object_offset: Tensor
    """The object's position, less `grip_position`."""
    object_axes: Tensor
    """[environments, 2, 3]: `grip_axes` in the object's own frame."""
    object_height: Tensor
    """Above its place on the table."""


class Lift(Reach):
    """conf/env/lift.yaml explains the arguments, and `RobotTask` how to add a term."""

    usual_observations = (*Reach.usual_observations, "grip_axes", "gripper", "object_offset", "object_axes")
    gripper_scale = _GRIPPER_SCALE

    def __init__(
        self,
        num_envs: int,
        object: str | None = None,
        cube_size: Positive = 0.04,
        cube_mass: Positive = 0.03,
        object_yaw: Varying[Span] = (-math.pi / 4, math.pi / 4),
        easy_starts: Varying[Fraction] = 0.0,
        **common: Any,
    ) -> None:
        self._object_name, self._cube = object, {"size": cube_size, "mass": cube_mass}
        self._object_yaw, self._easy_starts = object_yaw, easy_starts
        super().__init__(num_envs, **common)

    def furnish(self, spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: np.ndarray) -> list[str]:
        loose = model.jnt_bodyid[model.jnt_type == FREE].tolist()
        if self._object_name is not None:
            if (body := find_named(model, "body", self._object_name, "env.object")) not in loose:
                raise UsageError(f"env.object={self._object_name} cannot be lifted. Give that body a <freejoint/>.")
            loose = [body]
        if len(loose) > 1:
            raise UsageError(f"The scene has {len(loose)} loose bodies. Name the one to lift, with env.object=NAME.")
        if loose:
            self.object, self._cube = loose[0], {}
            return [f"object: {name_of(model, 'body', self.object)} (env.object)"]
        self.object, half = model.nbody, self._cube["size"] / 2
        aside = model.stat.center + model.stat.extent * np.array([-1, 0, 0.5])  # until an episode places it
        cube = spec.worldbody.add_body(name=CUBE, pos=aside)
        cube.add_freejoint()
        shape = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": [half] * 3, "rgba": (0.9, 0.45, 0.15, 1)}
        cube.add_geom(**shape, mass=self._cube["mass"], **SOLID)
        return [f"object: a cube of {200 * half:.3g} cm is added (env.cube_size, env.object)"]

    def arrange(self) -> list[str]:
        model, grip = self.model, self.grip
        if not grip.width or not self.arm.finger_actuators:
            hand = name_of(model, "body", self.root)
            raise UsageError(f"{hand} has no fingers that an actuator closes. Name the hand with env.gripper=NAME.")
        if self._cube and self._cube["size"] >= grip.width:
            raise UsageError(f"The fingers open by only {grip.width:.3g} m. Set env.cube_size below that.")
        joint = model.body_jntadr[self.object]
        self.address, dof = int(model.jnt_qposadr[joint]), int(model.jnt_dofadr[joint])
        self.pushed_dofs = [dof, dof + 1]
        self.rest = self.origin[2] + self._cube["size"] / 2 if self._cube else self.home.qpos[self.address + 2]
        """The object's z on the table."""
        self.upright = constant(self.home.qpos[self.address + 3 :][:4])
        self._gauge = gauge = int(np.ptp(grip.qpos, axis=0).argmax())  # the finger joint that moves most
        self._finger_qpos = int(model.jnt_qposadr[self.arm.finger_joints[gauge]])
        travel = np.zeros(model.nu)
        travel[self.finger_controls] = grip.ctrl[1] - grip.ctrl[0]
        self.finger_travel = constant(travel, torch.float32)
        self.curriculum.add("object_yaw", self._object_yaw, is_range=True)
        self.curriculum.add("easy_starts", self._easy_starts)
        self.start_opening: Tensor = nn.Buffer(torch.ones(self.num_envs))
        if self.curriculum.is_used("easy_starts"):
            self.easy_table = constant(self._easy_start_table())
        return []

    def _easy_start_table(self) -> np.ndarray:
        """Rows of qpos and the gripper's target: open over the object, or shut on it, on the table or in the air."""
        model, random, rows = self.model, np.random.default_rng(0), []
        low, high = np.array([self.curriculum.final[key] for key in ("ahead", "sideways")]).T
        weightless = copy.copy(model)
        weightless.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_GRAVITY)
        data, top = mujoco.MjData(weightless), self.length * self.curriculum.final["goal_height"][1]
        free = self.arm._replace(joints=[self.servos.joints[servo] for servo in self.driven])
        for number in range(_EASY_STARTS):
            is_holding = number % 2
            on_table = np.append((self.origin + random.uniform(low, high) @ self.spans[:2])[:2], self.rest)
            place = on_table + np.array([0, 0, max(0, random.uniform(-0.5, 1)) * (top if is_holding else top / 3)])
            mujoco.mj_resetData(weightless, data)
            data.qpos[:], data.ctrl[:] = self.home.qpos, self.home.ctrl
            if not reach_down_to(weightless, data, free, self.grip, place):
                continue
            across = data.xmat[self.root].reshape(3, 3) @ self.grip.across
            yaw = math.remainder(math.atan2(across[1], across[0]), math.pi / 2 if self._cube else math.pi)
            pose = data.qpos[self.address :][:7]
            pose[:3], pose[3:] = place if is_holding else on_table, self._turned(torch.tensor([yaw]))[0]
            if is_holding:
                data.ctrl[self.servos.controls] = data.qpos[model.jnt_qposadr[self.servos.joints]]
                data.ctrl[self.finger_controls] = self.grip.ctrl[0]
                with quiet():
                    mujoco.mj_step(weightless, data, round(_CLOSING_SECONDS / model.opt.timestep))
            rows.append([*data.qpos, 1 - is_holding])
        if not rows:
            raise UsageError(
                "The hand cannot point down at the table within env.ahead. Move that, or set env.easy_starts=0."
            )
        return np.array(rows)

    def _turned(self, yaw: Tensor) -> Tensor:
        """The object's quaternions, upright and turned by these angles."""
        (w, x, y, z), cos, sin = self.upright.unbind(), (yaw / 2).cos(), (yaw / 2).sin()
        return torch.stack([cos * w - sin * z, cos * x - sin * y, cos * y + sin * x, cos * z + sin * w], dim=1)

    def start_state(self) -> tuple[Tensor, Tensor]:
        (qpos, qvel), (low, high), at = super().start_state(), self.curriculum["object_yaw"], self.address
        qpos[:, at : at + 2], qpos[:, at + 2] = self.draw_places("ahead", "sideways")[:, :2], self.rest
        qpos[:, at + 3 : at + 7] = self._turned(low + (high - low) * self.random())
        self.start_opening = torch.ones_like(self.start_opening)
        if self.curriculum.stride is not None and self.curriculum.is_used("easy_starts"):
            count, is_easy = len(self.easy_table), self.random() < self.curriculum["easy_starts"]
            rows = self.easy_table.index_select(0, (count * self.random()).long().clamp(max=count - 1))
            qpos, self.start_opening = (
                torch.where(is_easy[:, None], rows[:, :-1], qpos),
                torch.where(is_easy, rows[:, -1].float(), 1),
            )
        return qpos, qvel

    def start_targets(self) -> Tensor:
        return torch.cat([super().start_targets(), self.start_opening[:, None] - 1], dim=1)

    def controls_for(self, targets: Tensor) -> Tensor:
        return super().controls_for(targets) + (targets[:, -1:] - 1) * self.finger_travel

    def measure(self) -> Lifting:
        state, (closed, opened) = super().measure(), self.grip.qpos[:, self._gauge].tolist()
        position, turn = self.physics.xpos[:, self.object].float(), self.physics.xmat[:, self.object].float()
        return Lifting(
            **vars(state) | {"goal_offset": self.goal - position},
            opening=(self.physics.qpos[:, self._finger_qpos].float() - closed) / (opened - closed),
            object_offset=position - state.grip_position,
            object_axes=(state.grip_axes[..., None] * turn.reshape(-1, 1, 3, 3)).sum(2),
            object_height=position[:, 2] - float(self.rest),
        )

    def observe_gripper(self, state: Lifting) -> Tensor:
        """Its opening, and its latest target."""
        return torch.stack([state.opening, 1 + state.last_action[:, -1]], dim=1)

    def observe_object_offset(self, state: Lifting) -> Tensor:
        """The object's position, less that of the point between the fingers."""
        return state.object_offset

    def observe_object_axes(self, state: Lifting) -> Tensor:
        """The directions in which the fingers point and close, in the object's own frame."""
        return state.object_axes.flatten(1)

    def ending_lost(self, state: Lifting) -> Tensor:
        """The object has fallen off the table, or is beyond the arm's reach."""
        from_base = (state.grip_position + state.object_offset - self.workspace[0])[:, :2]
        return (state.object_height < -0.1 * self.length) | (from_base.square().sum(1) > self.length**2)

    def held(self, state: Lifting) -> Tensor:
        """From 0 to 1: the object is between the fingers, and keeps them from closing as far as they are told to."""
        squeeze = (4 * (state.opening - 1 - state.last_action[:, -1])).clamp(0, 1)
        return squeeze * (2 - 2 * state.object_offset.square().sum(1).sqrt() / (0.5 * self.grip.width)).clamp(0, 1)

    def reward_approach(self, state: Lifting) -> Tensor:
        """1 with the object between the fingers, and less with distance."""
        return (nearness(state.object_offset, self.length / 3) + nearness(state.object_offset, self.grip.width / 2)) / 2

    def reward_open(self, state: Lifting) -> Tensor:
        """1 with the fingers at least half open. Without it, they learn to shut before they reach the object."""
        return (2 * state.opening).clamp(max=1)

    def reward_grasp(self, state: Lifting) -> Tensor:
        """1 while the object is held."""
        return self.held(state)

    def reward_raised(self, state: Lifting) -> Tensor:
        """The object's height as a share of the goal's, up to 1, while it is held."""
        goal_height = (self.goal[:, 2] - float(self.rest)).clamp(min=1e-3)
        return self.held(state) * (state.object_height / goal_height).clamp(0, 1)

    def reward_near(self, state: Reaching) -> Tensor:
        """As in `Reach`, while the object is held."""
        assert isinstance(state, Lifting)
        return self.held(state) * super().reward_near(state)

    def reward_action_rate(self, state: Any) -> Tensor:
        """The squared change in the arm's targets."""
        return state.action_change[:, :-1].square().sum(1)

    def hardware(self) -> dict[str, Any]:
        described = super().hardware()
        described["actuators"].append("gripper")
        hand, gauge = described["robot"]["hand"], self._gauge
        hand |= {
            "finger_joint": self.arm.finger_joints[gauge],
            "closed_and_open_qpos": self.grip.qpos[:, gauge].tolist(),
        }
        yaw = list(self.curriculum.final["object_yaw"])
        described["robot"]["object"] = {
            "body": self.object,
            "cube": self._cube or None,
            "rest": float(self.rest),
            "yaw": yaw,
        }
        return described
