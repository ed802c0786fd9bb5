"""A legged robot that follows commands for its forward, sideways and turning speeds."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import mujoco
import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor, nn

from noeira_cli.envs.physics.models import compile_spec, load_spec
from noeira_cli.envs.robots import rig
from noeira_cli.envs.robots.feet import Foot, Soles, gait_phases, geoms_of
from noeira_cli.envs.robots.ground import Ground, ground_geoms
from noeira_cli.envs.robots.legged import rig_legs
from noeira_cli.envs.robots.robot import FALLEN_HEIGHT, Direction, Robot
from noeira_cli.envs.robots.starts import Starts
from noeira_cli.envs.robots.terrain import ROUGH_WIDTH, TILE_WIDTH, TILES, Kind, Terrain, roughen
from noeira_cli.envs.robots.tree import FREE
from noeira_cli.envs.task import SUCCESS, Scene, constant
from noeira_cli.envs.tasks.joystick_commands import Commands, Following
from noeira_cli.envs.tasks.joystick_terms import JoystickTerms, Motion
from noeira_cli.envs.terms import symmetry
from noeira_cli.envs.terms.servo_task import ActionMode
from noeira_cli.errors import UsageError, log
from noeira_cli.settings import NonNegative, Positive, Seed, Span, Varying
from noeira_cli.spaces.batches import leading
from noeira_cli.spaces.mirror import Symmetry

QUADRUPED = Path(__file__).parents[1] / "robots" / "quadruped.xml"
_FIELDS = ("xpos", "xmat", "cvel", "subtree_com", "qfrc_actuator")
_TOUCHING = 0.004
"""A sole this near the ground is in contact, beyond any margins that the model gives them."""
_COMMANDS = ("forward_speed", "sideways_speed", "turning_rate")
_DISTURBED: dict[str, Any] = {
    "action_delay": (0.0, 0.02),
    "push_speed": 0.5,
    "reset_noise_scale": 0.1,
    "reward_floor": 0.0,
}
_ACTION_SCALE, _SCAN_SPACING = 0.75, 0.1


class Joystick(JoystickTerms):
    """The actor sees what a real robot measures, with noise, and the critic also sees the truth.

    conf/env/joystick.yaml explains the arguments, and `RobotTask` how to add a term.
    `version` 1 edits the model as older runs did, without checking that the robot still stands.
    """

    versioned = True
    sensors = ("angular_velocity", "gravity", "joint_offsets", "joint_speeds")

    def __init__(
        self,
        num_envs: int,
        rewards: Mapping[str, Varying[float] | None],
        model: str | None = None,
        body: str | None = None,
        keyframe: str | None = None,
        forward: Direction | None = None,
        feet: Sequence[str] | None = None,
        control_period: Positive = 0.02,
        timestep: Positive | None = None,
        simplify: bool = True,
        rough_height: NonNegative = 0.0,
        kp: Positive | Mapping[str, Positive] | None = None,
        kd: NonNegative | Mapping[str, NonNegative] | None = None,
        joint_damping: NonNegative | Mapping[str, NonNegative] | None = None,
        action_scale: Positive | Mapping[str, Positive] = _ACTION_SCALE,
        *,
        action_mode: ActionMode = "target",
        hold: Sequence[str] | None = None,
        home: Mapping[str, float] | None = None,
        forward_speed: Varying[Span] = (-1.0, 1.0),
        sideways_speed: Varying[Span] = (-0.5, 0.5),
        turning_rate: Varying[Span] = (-1.0, 1.0),
        command: tuple[float, float, float] | None = None,
        command_seconds: Varying[Positive] = 5.0,
        gait_frequency: Positive = 2.0,
        step_height: Positive = 0.06,
        march_in_place: bool = False,
        max_tilt: Positive = 1.2,
        mirror: bool = False,
        terrain: Literal["all"] | Kind | Sequence[Kind] | None = None,
        terrain_rows: Annotated[int, Interval(ge=1, le=20)] = 5,
        terrain_seed: Seed = 0,
        stair_height: Positive = 0.12,
        slope_degrees: Annotated[float, Interval(gt=0, le=60)] = 20.0,
        box_height: Positive = 0.12,
        bump_height: Positive = 0.1,
        spread: NonNegative | Literal["auto"] | None = None,
        scan_size: tuple[NonNegative, NonNegative] = (0.8, 0.4),
        version: Literal[1, 2] = 2,
        **common: Any,
    ) -> None:
        spec, given = load_spec(QUADRUPED if model is None else model)
        servos = rig.fit_servos(spec, given, kp, kd, joint_damping)
        pose, self.min_uprightness = rig.home_overrides(given, servos, home), math.cos(min(max_tilt, math.pi))
        legs = rig_legs(
            spec,
            lambda level: Robot(level, body, keyframe, forward, pose),
            feet,
            control_period,
            timestep,
            simplify,
            self.min_uprightness,
            careful=version > 1,
        )
        robot, sizes = legs.robot, dict(zip(TILES, (stair_height, slope_degrees, box_height, bump_height), strict=True))
        kinds = list(TILES) if terrain == "all" else [terrain] if isinstance(terrain, str) else terrain or []
        if kinds and rough_height:
            raise UsageError("env.terrain and env.rough_height each lay their own ground. Set env.rough_height=0.")
        if rough_height:
            roughen(spec, legs.level, robot.tree.bodies, rough_height)
        if kinds:
            origin, hardest = robot.home.start.xpos[robot.body, :2], [(kind, sizes[kind]) for kind in kinds]
            robot.ground = Terrain(spec, legs.level, robot.tree.bodies, hardest, terrain_rows, terrain_seed, origin)
        super().__init__(num_envs, compile_spec(spec), legs.frame_skip, _FIELDS, rewards=rewards, **_DISTURBED | common)
        if not kinds:
            robot.ground = Ground(self.model, robot.tree.bodies)  # the edits may have changed it
        self.robot, self.root, self.pushed_dofs = robot, robot.body, robot.tree.floor_dofs
        self.rough_height, self.step_height, self.gait_frequency = rough_height, step_height, gait_frequency
        self.march_in_place = march_in_place
        self.init_qpos.copy_(torch.tensor(robot.home.start.qpos))
        self.drive(servos, robot.home.controls.home, action_mode, action_scale, _ACTION_SCALE, hold)
        self._follow_feet(legs.feet, legs.level)
        self._lay_out_scan(scan_size)
        self.starts = self._spread_starts(spread, legs.level)

        ranges = [(value, value) for value in command] if command else [forward_speed, sideways_speed, turning_rate]
        final = [self.curriculum.add(key, span, is_range=True) for key, span in zip(_COMMANDS, ranges, strict=True)]
        self.curriculum.add("command_seconds", command_seconds)
        self.commands, self._following = Commands(num_envs, final), Following(num_envs)
        self.phase: Tensor = nn.Buffer(torch.zeros(num_envs))
        observations: dict[str, Any] = dict.fromkeys([*self.sensors, "last_action", "command", "clock"], "actor")
        observations |= {"truth": "critic", "height_scan": "critic" if kinds else None}
        metrics = ["speed_error", "yaw_error", "foot_lift", "fell", SUCCESS, *["terrain_row"] * bool(kinds)]
        self.assemble(metrics, observations=observations, endings={"fell": True})
        self._announce(legs.feet, legs.edits)
        self._symmetry = self._work_out_symmetry(legs.feet) if mirror else None

    def _follow_feet(self, feet: Sequence[Foot], level: mujoco.MjModel) -> None:
        robot, count = self.robot, self.num_envs
        margins = [level.geom_margin[geoms].max() for geoms in (geoms_of(feet), ground_geoms(level, robot.tree.bodies))]
        self.soles, self.touching = Soles(feet), _TOUCHING + float(sum(margins))
        self.axes = constant(robot.axes(), torch.float32)
        self.foot_phases = constant(gait_phases(robot, feet), torch.float32)
        bodies, start = [np.bincount(foot.bodies).argmax() for foot in feet], robot.home.start
        self.foot_bodies = constant(bodies, torch.int64)
        self.sole_normals = constant(start.xmat[bodies, 6:], torch.float32)
        self._foot_places = np.array([start.geom_xpos[foot.geoms].mean(0) for foot in feet])
        jacobians = np.zeros((len(feet), 3, level.nv))
        for jacobian, place, body in zip(jacobians, self._foot_places, bodies, strict=True):
            mujoco.mj_jac(level, start, jacobian, None, place, body)
        self.foot_rises = constant(jacobians[:, 2, self.joint_dofs.numpy()], torch.float32)
        left = np.cross([0, 0, 1], robot.heading)
        leftward = (self._foot_places - self._foot_places.mean(0)) @ left
        self.stance_weights = constant(leftward / max(leftward @ leftward, 1e-9), torch.float32)
        self.is_sideways = constant(np.abs(start.xaxis[self.servos.joints][self.driven] @ left) < 0.7, torch.float32)
        self.soles_before: Tensor = nn.Buffer(torch.zeros(count, len(feet), 3))
        self.foot_speeds: Tensor = nn.Buffer(torch.zeros(count, len(feet)))
        self.contacts: Tensor = nn.Buffer(torch.zeros(count, len(feet), dtype=torch.bool))
        self.foot_velocities: Tensor = nn.Buffer(torch.zeros(count, len(feet), 3))
        self.landing_speeds: Tensor = nn.Buffer(torch.zeros(count, len(feet)))

    def _lay_out_scan(self, size: tuple[float, float]) -> None:
        ahead, left = (_SCAN_SPACING * (np.arange(n + 1) - n / 2) for n in np.round(np.divide(size, _SCAN_SPACING)))
        self._scan_shape = len(ahead), len(left)
        self.scan_points = constant([(x, y) for x in ahead for y in left], torch.float32)

    def _spread_starts(self, spread: Any, level: mujoco.MjModel) -> Starts | None:
        robot, ground = self.robot, self.robot.ground
        is_free = (level.jnt_type[robot.tree.joints] == FREE).any()
        if isinstance(ground, Terrain):
            model, middles, reach = self.model, ground.middles, TILE_WIDTH / 2 if spread in ("auto", None) else spread
        elif spread == "auto" and ground.mapped and is_free and not self.rough_height:
            reach = ground.cell * np.array([ground.rows, ground.columns]) / 2
            model, middles = level, (ground.corner.numpy() + reach)[None, None]
        elif spread and spread != "auto":
            model, reach = self.model if self.rough_height else level, spread
            middles = robot.home.start.xpos[robot.body, :2][None, None]
        else:
            return None
        if not is_free:
            raise UsageError("env.terrain and env.spread need a robot with a <freejoint/>. Drop them.")
        self._spread = np.broadcast_to(reach, 2)
        return Starts(self.num_envs, model, robot, self._foot_places, middles, self._spread)

    def start_state(self) -> tuple[Tensor, Tensor]:
        tree, qpos = self.robot.tree, self.init_qpos.repeat(self.num_envs, 1)
        qpos.index_add_(1, self.joint_qpos, self.uniform(len(self.joint_qpos)))
        if self.starts is not None:
            self.starts.place(qpos, hardest=self.curriculum.stride is None)
        elif self.rough_height and tree.height_qpos is not None:
            for entry in tree.floor_qpos:
                qpos[:, entry] = self.uniform(1, ROUGH_WIDTH / 4)[:, 0]
            qpos[:, tree.height_qpos] += self.rough_height / tree.height_sign
        return qpos, self.init_qvel + self.uniform(self.model.nv)

    def start_episodes(self, mask: Tensor) -> None:
        self.robot.start_actuators(self.physics, mask)
        self.commands.draw(mask, [self.curriculum[key] for key in _COMMANDS])
        self._following.reset(mask)

    def reset(self, mask: Tensor) -> None:
        if self.starts is not None and self.curriculum.stride is not None:
            fell, progress = self._metrics.read()["fell"] > 0, self._following.progress()
            self.starts.move(up=mask & ~fell & (progress > 0), down=mask & (fell | (progress < 0)))
        super().reset(mask)
        soles, heights = self._soles()
        fresh = {"phase": self.random(), "soles_before": soles, "contacts": heights < self.touching}
        fresh |= {"foot_velocities": torch.zeros_like(soles)}
        for name, value in (
            fresh | dict.fromkeys(("foot_speeds", "landing_speeds"), torch.zeros_like(heights))
        ).items():
            setattr(self, name, torch.where(leading(mask, value), value, getattr(self, name)))

    def actuate(self, action: Tensor) -> None:
        super().actuate(action)
        self.phase = (self.phase + self.gait_frequency * self.dt) % 1
        soles, heights = self._soles()
        self.foot_velocities, contacts = (soles - self.soles_before) / self.dt, heights < self.touching
        self.landing_speeds = (contacts & ~self.contacts) * self.foot_speeds
        self.soles_before, self.contacts = soles, contacts
        self.foot_speeds = self.foot_velocities.square().sum(2).sqrt()

    def _soles(self) -> tuple[Tensor, Tensor]:
        return self.soles(self.physics.xpos, self.physics.xmat, self.robot.ground)

    def measure(self) -> Motion:
        physics, body = self.physics, self.root
        position, (spin, at_centre) = physics.xpos[:, body], physics.cvel[:, body].float().split(3, dim=1)
        lever = (position - physics.subtree_com[:, int(self.model.body_rootid[body])]).float()
        frame = (physics.xmat[:, body].float().reshape(-1, 3, 3, 1) * self.axes).sum(2)
        velocity = at_centre + torch.linalg.cross(spin, lever)
        height = (position[:, 2] - self.robot.ground(position)).float()
        (soles, foot_heights), moving = self._soles(), self.commands.moving() | self.march_in_place
        level_soles = (physics.xmat.index_select(1, self.foot_bodies)[..., 6:].float() * self.sole_normals).sum(2)
        angle = 2 * math.pi * self.phase
        return Motion(
            **self.measure_joints(),
            command=self.commands.current,
            clock=torch.stack([angle.sin(), angle.cos()], dim=1) * moving,
            velocity=(velocity[..., None] * frame).sum(1),
            angular_velocity=(spin[..., None] * frame).sum(1),
            gravity=-frame[:, 2],
            height=height - self.robot.height,
            height_scan=self._scan(position.float(), frame[:, :2, 0]),
            foot_heights=foot_heights,
            foot_positions=((soles - position[:, None].float())[..., None] * frame[:, None]).sum(2),
            foot_velocities=self.foot_velocities,
            foot_tilts=1 - level_soles.square(),
            contacts=self.contacts,
            landing_speeds=self.landing_speeds,
            swing=torch.where(moving, torch.sin(2 * math.pi * (self.phase[:, None] + self.foot_phases)), -1),
            fell=(frame[:, 2, 2] < self.min_uprightness) | (height < FALLEN_HEIGHT * self.robot.height),
        )

    def _scan(self, position: Tensor, nose: Tensor) -> Tensor:
        """`nose` is the level part of the forward direction, [num_envs, 2]."""
        (x, y, z), (ahead, left) = position.split(1, dim=1), self.scan_points.unbind(1)
        cos, sin = (nose * (nose.square().sum(1, keepdim=True) + 1e-12).rsqrt()).split(1, dim=1)
        above = (z + self.robot.height).expand(-1, len(ahead))
        points = torch.stack([x + cos * ahead - sin * left, y + sin * ahead + cos * left, above], dim=2)
        return (z - self.robot.ground(points) - self.robot.height).clamp(-1, 1)

    def judge(self, motion: Motion) -> dict[str, Tensor]:
        errors = {name: getattr(JoystickTerms, f"reward_{name}")(self, motion) for name in ("speed_error", "yaw_error")}
        at_top = motion.swing > 0.8  # with no such foot, the mean is NaN and so does not count
        values = {"foot_lift": (at_top * motion.foot_heights).sum(1) / at_top.sum(1), "fell": motion.fell}
        if self.starts is not None:
            is_training = self.curriculum.stride is not None
            values["terrain_row"] = 1 + (self.starts.row if is_training else 0 * self.starts.row + self.starts.rows - 1)
        values[SUCCESS] = self._following(motion, **errors)
        self.commands.draw(self.by_chance(self.curriculum["command_seconds"]), [self.curriculum[k] for k in _COMMANDS])
        return errors | values

    def _work_out_symmetry(self, feet: Sequence[Foot]) -> Symmetry:
        joints = symmetry.mirror_joints(self, self.robot)
        partners = symmetry.partners(self.robot, self._foot_places, [foot.name for foot in feet])
        lags = set((self.foot_phases[partners] - self.foot_phases).abs().tolist())
        if len(lags) > 1:
            raise symmetry.refusal("the gait is not its own mirror image, as with a foot on the middle line")
        error, clock = symmetry.physics_error(self, self.robot, joints), -1 if lags == {0.5} else 1
        log.info(f"mirror: a step and its mirror image differ by at most {error:.1%} (env.mirror)")
        return symmetry.mirror_terms(self, joints, lambda m: m.mirrored(joints, partners, clock, self._scan_shape))

    def set_training_stride(self, stride: int | None) -> None:
        super().set_training_stride(stride)
        if self.starts is not None:
            self.starts.row.zero_()

    def find_symmetry(self) -> Symmetry | None:
        return self._symmetry

    def _announce(self, feet: Sequence[Foot], edits: Sequence[str]) -> None:
        swings = self.foot_phases.tolist()
        pairs = [" + ".join(foot.name for foot, own in zip(feet, swings, strict=True) if own == p) for p in (0, 0.5)]
        for line in (
            *self.robot.choices(),
            f"feet: {', then '.join(pairs)} (env.feet)",
            *self.describe_servos(),
            *edits,
        ):
            log.info(line)
        if self.starts is not None:
            each = " of each tile" * isinstance(self.robot.ground, Terrain)
            length, width = 2 * self._spread
            log.info(f"starts: spread over {length:.3g} × {width:.3g} m{each} (env.spread)")
        if not self.robot.stands(self.model, self.min_uprightness, self.rough_height):
            (log.info if len(feet) == 2 else log.warning)(
                "The home action ends an episode: the robot falls with its servos held at home, so it must learn to "
                "balance. If it should stand by itself, check env.keyframe and env.kp."
            )

    def hardware(self) -> dict[str, Any]:
        described, robot = super().hardware(), self.robot
        described["robot"] |= {"body": self.root, "body_name": robot.body_name, "axes": robot.axes().T.tolist()}
        limits = [list(self.curriculum.final[key]) for key in _COMMANDS]
        described["robot"] |= {"gait_frequency": self.gait_frequency, "command_limits": limits}
        described["robot"] |= {"height": robot.height, "scan_points": self.scan_points.tolist()}
        described["robot"]["march_in_place"] = self.march_in_place
        return described

    def scene(self) -> Scene:
        physics, motion = self.physics, self.measure()
        above = physics.xpos[0, self.root].cpu().numpy() + np.array([0, 0, max(0.15, 0.9 * self.robot.height)])
        ahead = physics.xmat[0, self.root].cpu().numpy().reshape(3, 3) @ self.robot.axes()[:, 0]
        actual = [*motion.velocity[0, :2].tolist(), float(motion.angular_velocity[0, 2])]
        arrows = self.commands.arrows(above, math.atan2(ahead[1], ahead[0]), actual)
        return super().scene()._replace(follow=self.root, arrows=arrows)
