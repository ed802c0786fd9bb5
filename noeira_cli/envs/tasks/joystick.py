"""A legged robot that follows commands for its forward, sideways and turning speeds."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from noeira_cli.envs.actions import box_within
from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.physics.models import compile_spec, load_spec, part_names
from noeira_cli.envs.robots import rig
from noeira_cli.envs.robots.feet import Foot, Soles, find_feet, gait_phases
from noeira_cli.envs.robots.ground import Ground, ground_geoms
from noeira_cli.envs.robots.robot import FALLEN_HEIGHT, Direction, Robot
from noeira_cli.envs.task import SUCCESS, Scene, StepValues, constant
from noeira_cli.envs.tasks.joystick_terms import ActionDelay, Commands, Following, JoystickRewards, Motion, SensorNoise
from noeira_cli.errors import UsageError, log, suggest
from noeira_cli.settings import NonNegative, NonNegativeSpan, Positive, Span
from noeira_cli.spaces.batches import leading
from noeira_cli.spaces.parts import ObservationGroups

QUADRUPED = Path(__file__).parents[1] / "robots" / "quadruped.xml"
_FIELDS = ("xpos", "xmat", "cvel", "subtree_com", "qfrc_actuator")
_TOUCHING = 0.004
"""A sole this near the ground is in contact, beyond any margins that the model gives them."""
_LEADING = "reward_"


class Joystick(JoystickRewards, MujocoTask):
    """The actor sees what a real robot measures, with noise, and the critic also sees the truth.

    An action is each servo's target. To add to the reward, define `reward_NAME(self, motion)` in a subclass, and
    give it the weight `env.rewards.NAME`. conf/env/joystick.yaml explains the arguments.
    `version` 1 edits the model as older runs did, without checking that the robot still stands.
    """

    versioned = scales_its_space = True
    reserved_keys = (*MujocoTask.reserved_keys, "preset")

    def __init__(
        self,
        num_envs: int,
        rewards: Mapping[str, float | None],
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
        action_scale: Positive = 0.75,
        action_delay: NonNegativeSpan = (0.0, 0.02),
        noise: Mapping[str, NonNegative] | None = None,
        forward_speed: Span = (-1.0, 1.0),
        sideways_speed: Span = (-0.5, 0.5),
        turning_rate: Span = (-1.0, 1.0),
        command: tuple[float, float, float] | None = None,
        command_seconds: Positive = 5.0,
        push_speed: NonNegative = 0.5,
        push_seconds: Positive = 5.0,
        gait_frequency: Positive = 2.0,
        step_height: Positive = 0.06,
        max_tilt: Positive = 1.2,
        reward_floor: float | None = 0.0,
        reset_noise_scale: NonNegative = 0.1,
        version: Literal[1, 2] = 2,
    ) -> None:
        spec, given = load_spec(QUADRUPED if model is None else model)
        self._servos = rig.fit_servos(spec, given, kp, kd, joint_damping)
        self.min_uprightness = math.cos(min(max_tilt, math.pi))
        substeps = control_period / (timestep or spec.option.timestep)
        # Rounding down makes the time step longer than the model's. If the robot then falls, round up.
        counts = [max(1, round(substeps)), *[math.ceil(substeps - 1e-9)] * (version > 1)]
        for frame_skip in dict.fromkeys(counts):
            spec.option.timestep = control_period / frame_skip
            level = compile_spec(spec)
            robot = Robot(level, body, keyframe, forward)
            if frame_skip == counts[-1] or robot.stands(level, self.min_uprightness):
                break
        found = find_feet(level, robot, feet)
        soles = [geom for foot in found for geom in foot.geoms]
        edits = rig.edits_for(level, robot.tree.bodies, soles, converge=version > 1) if simplify else {}
        made = list(edits)
        if edits and version > 1:
            made = rig.harmless(spec, edits, lambda edited: robot.stands(edited, self.min_uprightness))
        for edit in made:
            edits[edit](spec)
        if rough_height:
            rig.roughen(spec, level, robot.tree.bodies, rough_height)
        super().__init__(num_envs, compile_spec(spec), frame_skip, _FIELDS, reset_noise_scale)
        robot.ground = Ground(self.model, robot.tree.bodies)  # the edits may have changed it
        self.robot, self.root = robot, robot.body
        self.rough_height, self.step_height = rough_height, step_height
        self.push_speed, self.push_chance = push_speed, min(1.0, self.dt / push_seconds)
        self.gait_frequency, self.reward_floor = gait_frequency, reward_floor
        self.soles, floors = Soles(found), ground_geoms(level, robot.tree.bodies)
        self.touching = _TOUCHING + float(level.geom_margin[soles].max() + level.geom_margin[floors].max())
        self.weights = self._checked_weights(rewards)

        joints, home = self._servos.joints, robot.home.controls.home
        self.init_qpos.copy_(torch.tensor(robot.home.start.qpos))
        low, high = self._servos.limits.T
        self.action_space = box_within(np.maximum(home - action_scale, low), np.minimum(home + action_scale, high))
        margin = np.where(np.isfinite(high - low), 0.025 * (high - low), 0)
        self.soft_limits = constant([low + margin, high - margin], torch.float32)
        self.axes = constant(robot.axes(), torch.float32)
        self.home_pose = constant(home, torch.float32)
        self.foot_phases = constant(gait_phases(robot, found), torch.float32)
        self.joint_qpos = constant(self.model.jnt_qposadr[joints], torch.int64)
        self.joint_dofs = constant(self.model.jnt_dofadr[joints], torch.int64)

        ranges = [(value, value) for value in command] if command else [forward_speed, sideways_speed, turning_rate]
        self.commands = Commands(num_envs, ranges, self.dt / command_seconds)
        self.delay = ActionDelay(num_envs, len(joints), [seconds / self.dt for seconds in action_delay])
        self.noise = SensorNoise(num_envs, len(joints), noise or {})
        self.phase: Tensor = nn.Buffer(torch.zeros(num_envs))
        self.soles_before: Tensor = nn.Buffer(torch.zeros(num_envs, len(found), 3))
        self.foot_speeds: Tensor = nn.Buffer(torch.zeros(num_envs, len(found)))
        self.contacts: Tensor = nn.Buffer(torch.zeros(num_envs, len(found), dtype=torch.bool))
        self._following = Following(num_envs)
        terms = [*self.weights, *["floor"] * (reward_floor is not None)]
        names = ["speed_error", "yaw_error", "foot_lift", "fell", SUCCESS, *(_LEADING + name for name in terms)]
        self._metrics = StepValues(names, num_envs)
        boxes = {name: Box(-np.inf, np.inf, tuple(part.shape[1:])) for name, part in self.observe().items()}
        self.observation_space = ObservationGroups(boxes, critic_only=["truth"])
        self._announce(found, made, [edit for edit in edits if edit not in made])

    def _terms(self) -> list[str]:
        methods = (name for name in dir(type(self)) if callable(getattr(type(self), name)))
        return [name.removeprefix(_LEADING) for name in methods if name.startswith(_LEADING)]

    def _checked_weights(self, rewards: Mapping[str, float | None]) -> dict[str, float]:
        for name in rewards:
            if name not in self._terms():
                hint = suggest(name, self._terms(), "env.rewards.")
                raise UsageError(f"env.rewards.{name}: {type(self).__name__} has no method reward_{name}. {hint}")
        for name in self._terms():
            if name not in rewards and not hasattr(JoystickRewards, _LEADING + name):
                raise UsageError(f"{type(self).__name__}.reward_{name} has no weight. Add env.rewards.{name}=NUMBER.")
        if not any(rewards.values()):
            raise UsageError("Every weight in env.rewards is 0, so there is nothing to learn. Give one a value.")
        return {name: weight for name, weight in rewards.items() if weight}

    def start_state(self) -> tuple[Tensor, Tensor]:
        tree, qpos = self.robot.tree, self.init_qpos.repeat(self.num_envs, 1)
        qpos.index_add_(1, self.joint_qpos, self.uniform(len(self.joint_qpos)))
        if self.rough_height and tree.height_qpos is not None:
            for entry in tree.floor_qpos:
                qpos[:, entry] = self.uniform(1, rig.ROUGH_WIDTH / 4)[:, 0]
            qpos[:, tree.height_qpos] += self.rough_height / tree.height_sign
        return qpos, self.init_qvel + self.uniform(self.model.nv)

    def reset(self, mask: Tensor) -> None:
        super().reset(mask)
        self.robot.start_actuators(self.physics, mask)
        for part in (self.commands, self.delay, self.noise, self._following):
            part.reset(mask)
        soles, heights = self._soles()
        fresh = {"phase": torch.rand_like(self.phase), "soles_before": soles, "contacts": heights < self.touching}
        for name, value in (fresh | {"foot_speeds": torch.zeros_like(heights)}).items():
            setattr(self, name, torch.where(leading(mask, value), value, getattr(self, name)))

    def _trunk(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Its velocity, angular velocity and the direction of gravity, in its own frame, and its height."""
        physics, body = self.physics, self.root
        position, (spin, at_centre) = physics.xpos[:, body], physics.cvel[:, body].float().split(3, dim=1)
        lever = (position - physics.subtree_com[:, int(self.model.body_rootid[body])]).float()
        frame = (physics.xmat[:, body].float().reshape(-1, 3, 3, 1) * self.axes).sum(2)
        velocity = at_centre + torch.linalg.cross(spin, lever)
        height = (position[:, 2] - self.robot.ground(position)).float()
        return (velocity[..., None] * frame).sum(1), (spin[..., None] * frame).sum(1), -frame[:, 2], height

    def _joints(self) -> tuple[Tensor, Tensor]:
        """Their positions and speeds."""
        qpos, qvel = self.physics.qpos, self.physics.qvel
        return qpos.index_select(1, self.joint_qpos).float(), qvel.index_select(1, self.joint_dofs).float()

    def _soles(self) -> tuple[Tensor, Tensor]:
        return self.soles(self.physics.xpos, self.physics.xmat, self.robot.ground)

    def observe(self) -> dict[str, Tensor]:  # type: ignore[override]
        velocity, spin, gravity, height = self._trunk()
        positions, speeds = self._joints()
        true = {"angular_velocity": spin, "gravity": gravity}
        true |= {"joint_offsets": positions - self.home_pose, "joint_speeds": speeds}
        angle = 2 * math.pi * self.phase
        known = {
            "last_action": self.delay.latest(),
            "command": self.commands.current,
            "clock": torch.stack([angle.sin(), angle.cos()], dim=1) * self.commands.moving(),
        }
        hidden = [velocity, height[:, None], self._soles()[1], self.contacts.float()]
        return self.noise(true) | known | {"truth": torch.cat([*true.values(), *hidden], dim=1)}

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        self._push()
        change = action - self.home_pose - self.delay.latest()
        self.simulate(self.home_pose + self.delay(action - self.home_pose))
        self.phase = (self.phase + self.gait_frequency * self.dt) % 1
        motion = self._measure(change)
        terms = {_LEADING + name: w * getattr(self, _LEADING + name)(motion) for name, w in self.weights.items()}
        errors = {
            "speed_error": (motion.velocity[:, :2] - motion.command[:, :2]).square().sum(1).sqrt(),
            "yaw_error": (motion.angular_velocity[:, 2] - motion.command[:, 2]).abs(),
        }
        at_top = motion.swing > 0.8  # with no such foot, the mean is NaN and so does not count
        lift = (at_top * motion.foot_heights).sum(1) / at_top.sum(1)
        total = torch.stack(list(terms.values())).sum(0)
        reward = total if self.reward_floor is None else total.clamp(min=self.reward_floor)
        ending = {"fell": motion.fell, SUCCESS: self._following(motion, **errors)}
        self._metrics.write(terms | errors | ending | {"foot_lift": lift, _LEADING + "floor": reward - total})
        self.commands.advance()
        self.noise.advance()
        return reward, motion.fell

    def _push(self) -> None:
        if self.push_speed:
            pushed = torch.rand_like(self.phase) < self.push_chance
            for dof in self.robot.tree.floor_dofs:
                self.physics.qvel[:, dof] += pushed * self.push_speed * (2 * torch.rand_like(self.phase) - 1)

    def _measure(self, action_change: Tensor) -> Motion:
        """Describe the step just taken, and remember its feet for the next."""
        velocity, spin, gravity, height = self._trunk()
        (positions, speeds), (soles, foot_heights) = self._joints(), self._soles()
        foot_velocities, contacts = (soles - self.soles_before) / self.dt, foot_heights < self.touching
        swing = torch.sin(2 * math.pi * (self.phase[:, None] + self.foot_phases))
        motion = Motion(
            command=self.commands.current,
            velocity=velocity,
            angular_velocity=spin,
            gravity=gravity,
            height=height - self.robot.height,
            joint_offsets=positions - self.home_pose,
            joint_speeds=speeds,
            joint_excess=torch.maximum(self.soft_limits[0] - positions, positions - self.soft_limits[1]).clamp(min=0),
            torques=self.physics.qfrc_actuator.index_select(1, self.joint_dofs).float(),
            action_change=action_change,
            foot_heights=foot_heights,
            foot_velocities=foot_velocities,
            contacts=contacts,
            landing_speeds=(contacts & ~self.contacts) * self.foot_speeds,
            swing=torch.where(self.commands.moving(), swing, -1),
            fell=(-gravity[:, 2] < self.min_uprightness) | (height < FALLEN_HEIGHT * self.robot.height),
        )
        self.soles_before, self.contacts, self.foot_speeds = soles, contacts, foot_velocities.square().sum(2).sqrt()
        return motion

    def metrics(self) -> dict[str, Tensor]:
        """The tracking errors, a swinging foot's height, falls, `is_success` so far, and the reward's terms."""
        return self._metrics.read()

    def shared_state_names(self) -> Collection[str]:
        return ()

    def _announce(self, feet: Sequence[Foot], made: Sequence[str], skipped: Sequence[str]) -> None:
        servos, period = self._servos, self.model.opt.timestep

        def span(values: np.ndarray) -> str:
            return " to ".join(dict.fromkeys(f"{value:.3g}" for value in (values.min(), values.max())))

        swings = self.foot_phases.tolist()
        pairs = [" + ".join(foot.name for foot, own in zip(feet, swings, strict=True) if own == p) for p in (0, 0.5)]
        replaced = f"; {len(servos.replaced)} replace actuators of another kind" if servos.replaced else ""
        gains = f"kp {span(servos.kp)} and kd {span(servos.kd)}"
        choices = [
            *self.robot.choices(),
            f"feet: {', then '.join(pairs)} (env.feet)",
            f"servos: {len(servos.joints)}, with {gains} (env.kp, env.kd){replaced}",
            f"physics: {self.frame_skip} steps of {1e3 * period:.3g} ms (env.timestep)",
            f"simplified: {'; '.join(made) or 'nothing'} (env.simplify)",
            *[f"not simplified, since the robot would fall: {'; '.join(skipped)}"] * bool(skipped),
        ]
        for line in choices:
            log.info(line)
        if not self.robot.stands(self.model, self.min_uprightness, self.rough_height):
            log.warning(
                "The home action ends an episode: the robot falls with its servos held at home, so it must learn to "
                "balance. If it should stand by itself, check env.keyframe and env.kp."
            )

    def hardware(self) -> dict[str, Any]:
        servos, names = self._servos, part_names(self.model)["joints"]
        per_joint = {
            "home_pose": self.robot.home.controls.home,
            "kp": servos.kp,
            "kd": servos.kd,
            "joint_damping": self.model.dof_damping[self.model.jnt_dofadr[servos.joints]],
            "torque_limits": _finite_or_none(servos.torque_limits),
        }
        robot = {"joints": [names[joint] for joint in servos.joints]} | {k: v.tolist() for k, v in per_joint.items()}
        robot |= {"body": self.root, "body_name": self.robot.body_name, "axes": self.robot.axes().T.tolist()}
        robot |= {"start_qpos": self.init_qpos.tolist(), "gait_frequency": self.gait_frequency}
        robot["command_limits"] = self.commands.limits.T.tolist()
        return super().hardware() | {"control_limits": _finite_or_none(servos.limits).tolist(), "robot": robot}

    def scene(self) -> Scene:
        physics, (velocity, spin, *_) = self.physics, self._trunk()
        above = physics.xpos[0, self.root].cpu().numpy() + np.array([0, 0, max(0.15, 0.9 * self.robot.height)])
        ahead = physics.xmat[0, self.root].cpu().numpy().reshape(3, 3) @ self.robot.axes()[:, 0]
        actual = [*velocity[0, :2].tolist(), float(spin[0, 2])]
        arrows = self.commands.arrows(above, math.atan2(ahead[1], ahead[0]), actual)
        return super().scene()._replace(follow=self.root, arrows=arrows)


def _finite_or_none(values: np.ndarray) -> np.ndarray:
    """JSON has no infinity."""
    return np.where(np.isfinite(values), values, np.array(None))
