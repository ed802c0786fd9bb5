"""An arm that brings its hand to a goal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import mujoco
import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.physics.models import compile_spec, load_spec, quiet
from noeira_cli.envs.robots import rig
from noeira_cli.envs.robots.arm import find_arm, grip_place, measure_grip
from noeira_cli.envs.robots.ground import Ground, colliding_geoms, ground_geoms
from noeira_cli.envs.robots.robot import named_key, posed
from noeira_cli.envs.robots.servos import measure_controls
from noeira_cli.envs.robots.tree import name_of
from noeira_cli.envs.task import SUCCESS, Scene, constant
from noeira_cli.envs.terms.servo_task import ActionMode, JointState, ServoTask
from noeira_cli.errors import log
from noeira_cli.settings import NonNegative, Positive, Span, Varying

ARM = Path(__file__).parents[1] / "robots" / "arm.xml"
_FIELDS = ("xpos", "xmat", "qfrc_actuator")
_ACTION_SCALE = 0.05
SOLID: dict[str, Any] = {"contype": 1, "conaffinity": 2**31 - 1, "group": 0}
"""Makes a geom that is added seen, and felt by all others, whatever the model's defaults."""
_GREEN = (0.1, 0.8, 0.2, 1)


@dataclass(frozen=True)
class Reaching(JointState):
    """The truth after a step, with environments on axis 0. Vectors are in the world's frame, in metres."""

    grip_position: Tensor
    """That of the point between the fingers."""
    grip_axes: Tensor
    """[environments, 2, 3]: the directions in which the fingers point, and close."""
    goal_offset: Tensor
    """The goal, less what should be there."""


def nearness(offset: Tensor, metres: float) -> Tensor:
    """1 at no offset, and 0.24 at so many metres."""
    return 1 - torch.tanh(offset.square().sum(1).sqrt() / metres)


class Reach(ServoTask):
    """conf/env/reach.yaml explains the arguments, and `RobotTask` how to add a term."""

    sensors = ("joint_offsets", "joint_speeds")
    usual_observations: ClassVar[tuple[str, ...]] = (
        "joint_offsets",
        "joint_speeds",
        "servo_errors",
        "grip_position",
        "goal_offset",
    )
    gripper_scale: float | None = None
    """How far an action may move the gripper's opening, which runs from 0 to 1. With None it stays open."""

    def __init__(
        self,
        num_envs: int,
        model: str | None = None,
        gripper: str | None = None,
        keyframe: str | None = None,
        home: Mapping[str, float] | None = None,
        control_period: Positive = 0.04,
        timestep: Positive | None = None,
        simplify: bool = True,
        kp: Positive | Mapping[str, Positive] | None = None,
        kd: NonNegative | Mapping[str, NonNegative] | None = None,
        joint_damping: NonNegative | Mapping[str, NonNegative] | None = None,
        action_scale: Positive | Mapping[str, Positive] = _ACTION_SCALE,
        action_mode: ActionMode = "change",
        hold: Sequence[str] | None = None,
        ahead: Varying[Span] = (0.35, 0.65),
        sideways: Varying[Span] = (-0.2, 0.2),
        goal_height: Varying[Span] = (0.1, 0.5),
        success_distance: Positive = 0.02,
        **common: Any,
    ) -> None:
        spec, given = load_spec(ARM if model is None else model)
        arm = find_arm(given, gripper)
        servos = rig.fit_servos(spec, given, kp, kd, joint_damping, arm.actuators)
        frame_skip = max(1, round(control_period / (timestep or spec.option.timestep)))
        spec.option.timestep = control_period / frame_skip
        bodies = np.flatnonzero(given.body_treeid == given.body_treeid[arm.hand])
        notes = _add_floor(spec, given, bodies) + self.furnish(spec, given, bodies)
        level = compile_spec(spec)
        on_hand = np.isin(level.body_weldid[level.geom_bodyid], [arm.hand, *(b for own in arm.fingers for b in own)])
        touching = np.flatnonzero(on_hand & colliding_geoms(level)).tolist()
        edits = rig.edits_for(level, bodies, touching, True, "of the arm, only the hand collides") if simplify else {}
        for edit in edits.values():
            edit(spec)
        super().__init__(num_envs, compile_spec(spec), frame_skip, _FIELDS, **common)

        key = 0 if keyframe is None and named_key(given, None) is None and given.nkey else named_key(given, keyframe)
        self.home = start = posed(self.model, key, rig.home_overrides(given, servos, home))
        with quiet():
            start.ctrl[:] = measure_controls(self.model, start.qpos).home
        self.arm, self.grip, self.root = arm, measure_grip(self.model, arm, start), arm.hand
        self.finger_controls = self.model.actuator_ctrladr[arm.finger_actuators]
        start.ctrl[self.finger_controls] = self.grip.ctrl[1]
        if self.grip.width:
            start.qpos[self.model.jnt_qposadr[arm.finger_joints]] = self.grip.qpos[1]
        self.init_qpos.copy_(torch.tensor(start.qpos))
        self.drive(servos, start.ctrl.copy(), action_mode, action_scale, _ACTION_SCALE, hold, self.gripper_scale)
        self.pushed_dofs = self.joint_dofs.tolist()
        self.hand_frame = constant([self.grip.point, self.grip.approach, self.grip.across], torch.float32)

        self._lay_out_workspace(bodies)
        for name, span in {"ahead": ahead, "sideways": sideways, "goal_height": goal_height}.items():
            self.curriculum.add(name, span, is_range=True)
        self.success_distance = success_distance
        self.goal: Tensor = nn.Buffer(torch.zeros(num_envs, 3))
        notes += self.arrange()
        self.assemble(["distance", SUCCESS], observations=dict.fromkeys(self.usual_observations, "actor"))
        pose = "the model's own pose" if key is None else f"keyframe {name_of(given, 'key', key)}"
        self._announce(pose, [f"simplified: {'; '.join(edits) or 'nothing'} (env.simplify)", *notes])

    def furnish(self, spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: np.ndarray) -> list[str]:
        """Add to the scene, in which the arm is `bodies`. Returns lines that say what was chosen."""
        return []

    def arrange(self) -> list[str]:
        """Finish the task, once the arm and its workspace are known. Returns lines that say what was chosen."""
        return []

    def _lay_out_workspace(self, bodies: np.ndarray) -> None:
        """It lies on the table, in the direction in which the arm points at home."""
        points = np.array([*self.home.xanchor[self.arm.joints], grip_place(self.home, self.arm, self.grip)])
        self.length = float(np.linalg.norm(np.diff(points[1:], axis=0), axis=1).sum())
        outwards = (points[-1] - points[0]) * (1, 1, 0)
        is_clear = np.linalg.norm(outwards) > 0.1 * self.length
        ahead = outwards / np.linalg.norm(outwards) if is_clear else np.array([1.0, 0, 0])
        middle = torch.tensor(points[0] + self.length * (0.5 * ahead + (0, 0, 0.2)), dtype=torch.float32)
        self.origin = np.array([*points[0, :2], float(Ground(self.model, bodies)(middle))])
        self.spans = self.length * np.array([ahead, np.cross([0, 0, 1], ahead), [0, 0, 1]])
        self.workspace = constant([self.origin, *self.spans], torch.float32)

    def draw_places(self, *keys: str) -> Tensor:
        """[num_envs, 3]: points within these settings' ranges, which lie ahead, to the left and up from the base."""
        ranges = [self.curriculum[key] for key in keys]
        shares = [(low + (high - low) * self.random(1)) * self.workspace[1 + n] for n, (low, high) in enumerate(ranges)]
        return self.workspace[0] + torch.stack(shares).sum(0)

    def start_state(self) -> tuple[Tensor, Tensor]:
        qpos = self.init_qpos.repeat(self.num_envs, 1)
        qpos.index_add_(1, self.joint_qpos, self.uniform(len(self.joint_qpos)))
        return qpos, self.init_qvel.repeat(self.num_envs, 1)

    def start_episodes(self, mask: Tensor) -> None:
        self.goal = torch.where(mask[:, None], self.draw_places("ahead", "sideways", "goal_height"), self.goal)

    def measure(self) -> Reaching:
        turn = self.physics.xmat[:, self.root].float().reshape(-1, 1, 3, 3)
        in_world = (turn * self.hand_frame[:, None]).sum(3)
        position = self.physics.xpos[:, self.root].float() + in_world[:, 0]
        joints = self.measure_joints()
        return Reaching(**joints, grip_position=position, grip_axes=in_world[:, 1:], goal_offset=self.goal - position)

    def judge(self, state: Reaching) -> dict[str, Tensor]:
        distance = state.goal_offset.square().sum(1).sqrt()
        return {"distance": distance, SUCCESS: distance < self.success_distance}

    def observe_servo_errors(self, state: Reaching) -> Tensor:
        """Each joint's latest target less its position."""
        return state.last_action[:, : state.joint_offsets.shape[1]] - state.joint_offsets

    def observe_grip_position(self, state: Reaching) -> Tensor:
        """In the world's frame."""
        return state.grip_position

    def observe_grip_axes(self, state: Reaching) -> Tensor:
        """The directions in which the fingers point, and close."""
        return state.grip_axes.flatten(1)

    def observe_goal_offset(self, state: Reaching) -> Tensor:
        """The goal, less what should be there."""
        return state.goal_offset

    def reward_near(self, state: Reaching) -> Tensor:
        """1 at the goal, and 0.24 at a third of the arm's length."""
        return nearness(state.goal_offset, self.length / 3)

    def reward_precise(self, state: Reaching) -> Tensor:
        """1 at the goal, and 0.24 at twice `env.success_distance`."""
        return nearness(state.goal_offset, 2 * self.success_distance)

    def reward_fingers_down(self, state: Reaching) -> Tensor:
        """1 with the fingers pointing down, and 0 with them level."""
        return (-state.grip_axes[:, 0, 2]).clamp(min=0)

    def _announce(self, pose: str, notes: Sequence[str]) -> None:
        arm, model = self.arm, self.model
        at = "" if arm.site is None else f" at the site {name_of(model, 'site', arm.site)}"
        fingers = f"fingers that open by {100 * self.grip.width:.3g} cm" if self.grip.width else "no fingers"
        lines = [f"hand: {name_of(model, 'body', arm.hand)}{at}, with {fingers} (env.gripper)"]
        lines += [f"home: {pose} (env.keyframe); the arm is {self.length:.3g} m long, over z = {self.origin[2]:.3g}"]
        for line in (*lines, *self.describe_servos(), *notes):
            log.info(line)

    def hardware(self) -> dict[str, Any]:
        described, grip, final = super().hardware(), self.grip, self.curriculum.final
        hand = {"body": self.root, "body_name": name_of(self.model, "body", self.root)}
        hand |= {name: getattr(grip, name).tolist() for name in ("point", "approach", "across")}
        hand |= {"finger_actuators": self.arm.finger_actuators, "closed_and_open_ctrl": grip.ctrl.tolist()}
        workspace = {"origin": self.origin.tolist(), "axes": self.spans.tolist()}
        workspace["ranges"] = [list(final[key]) for key in ("ahead", "sideways", "goal_height")]
        described["robot"] |= {"hand": hand, "workspace": workspace, "success_distance": self.success_distance}
        return described

    def scene(self) -> Scene:
        goal, reach = self.goal[0].cpu().numpy(), max(self.success_distance, 0.03)
        arrows = np.array(
            [[*(goal + 2 * reach * way), *(goal + 0.3 * reach * way), *_GREEN] for way in (*np.eye(3), *-np.eye(3))]
        )
        return super().scene()._replace(follow=int(self.model.jnt_bodyid[self.arm.joints[0]]), arrows=arrows)


def _add_floor(spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: np.ndarray) -> list[str]:
    """Give a model that is only the arm something to work on, level with its base."""
    base = model.body_rootid[bodies[0]]
    if (model.body_rootid[model.geom_bodyid[ground_geoms(model, bodies)]] != base).any():
        return []
    height = 0 if base == bodies[0] else model.body_pos[base, 2]  # with no fixed body, it stands on the world
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 0.1), pos=(0, 0, height), **SOLID)
    return ["table: the model has none, so a floor is added at the arm's base"]
