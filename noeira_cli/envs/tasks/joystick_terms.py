"""The terms of the `joystick` task, and the state that they read. `ServoTask` has those of the joints alone."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from noeira_cli.envs.robots.robot import Robot
from noeira_cli.envs.terms.servo_task import JointState, ServoTask
from noeira_cli.spaces.mirror import Swap


@dataclass(frozen=True)
class Motion(JointState):
    """The truth after a step, with environments on axis 0. Vectors are in the trunk's frame: forward, left, up."""

    command: Tensor
    """Forward and leftward speed in m/s, and the turning rate in rad/s."""
    clock: Tensor
    """The sine and cosine of the gait's phase, or zeros when told to stand."""
    velocity: Tensor
    angular_velocity: Tensor
    gravity: Tensor
    """A unit vector."""
    height: Tensor
    """The trunk's, above the ground under it, less its height at home."""
    height_scan: Tensor
    """As `height`, above each point of a grid that turns with the robot, within ±1 m."""
    foot_heights: Tensor
    foot_positions: Tensor
    """[environments, feet, 3]."""
    foot_velocities: Tensor
    """[environments, feet, 3], in the world's frame."""
    foot_tilts: Tensor
    """The squared sine of each sole's tilt."""
    contacts: Tensor
    landing_speeds: Tensor
    """For a foot that has just landed, its speed in the step before. Otherwise 0."""
    swing: Tensor
    """Where the gait clock wants each foot: 1 at the top of its swing, and -1 in mid-stance or when told to stand."""
    fell: Tensor

    def mirrored(self, joints: Swap, feet: np.ndarray, clock_sign: int, scan_shape: tuple[int, int]) -> "Motion":
        """The same with left and right exchanged. `feet` has each foot's partner."""
        of_joints = ("joint_offsets", "joint_speeds", "torques", "last_action", "action_change")
        of_feet, flip = ("foot_heights", "foot_tilts", "contacts", "landing_speeds", "swing"), torch.tensor([1, -1, 1])
        return replace(
            self,
            **{name: joints(getattr(self, name)) for name in of_joints},
            **{name: getattr(self, name)[:, feet] for name in of_feet},
            joint_excess=self.joint_excess[:, joints.sources],
            command=self.command * torch.tensor([1, -1, -1]),
            clock=self.clock * clock_sign,
            velocity=self.velocity * flip,
            angular_velocity=self.angular_velocity * -flip,
            gravity=self.gravity * flip,
            height_scan=self.height_scan.unflatten(1, scan_shape).flip(2).flatten(1),
            foot_positions=self.foot_positions[:, feet] * flip,
            foot_velocities=self.foot_velocities[:, feet] * flip,
        )


class JoystickTerms(ServoTask):
    """Each reward gives values of 0 or more. A cost has a negative weight."""

    robot: Robot
    step_height: float
    stance_weights: Tensor
    """For each foot, what its leftward position adds to the stance's width, as a share of the width at home."""
    foot_rises: Tensor
    """[feet, joints]: how far each foot rises for a radian of each joint, at home."""
    is_sideways: Tensor
    """For each joint, whether it does anything but swing a limb forwards and backwards."""

    def observe_angular_velocity(self, motion: Motion) -> Tensor:
        """As an IMU gives it."""
        return motion.angular_velocity

    def observe_gravity(self, motion: Motion) -> Tensor:
        """As an IMU gives it."""
        return motion.gravity

    def observe_command(self, motion: Motion) -> Tensor:
        """Forward and leftward m/s, and turning rad/s."""
        return motion.command

    def observe_clock(self, motion: Motion) -> Tensor:
        """The gait's phase."""
        return motion.clock

    def observe_velocity(self, motion: Motion) -> Tensor:
        """The trunk's, for a robot that can estimate it."""
        return motion.velocity

    def observe_height_scan(self, motion: Motion) -> Tensor:
        """The trunk's height above the ground around it."""
        return motion.height_scan

    def observe_truth(self, motion: Motion) -> Tensor:
        """The sensors without noise, the trunk's velocity and height, and the feet's heights and contacts."""
        sensed = [motion.angular_velocity, motion.gravity, motion.joint_offsets, motion.joint_speeds]
        height = motion.height[:, None] + self.robot.height
        return torch.cat([*sensed, motion.velocity, height, motion.foot_heights, motion.contacts.float()], dim=1)

    def ending_fell(self, motion: Motion) -> Tensor:
        """The trunk has tilted beyond `env.max_tilt`, or sunk below 40% of its height."""
        return motion.fell

    def reward_speed(self, motion: Motion) -> Tensor:
        """1 at the commanded speed, and 0.37 at 0.5 m/s from it."""
        return torch.exp(-(motion.velocity[:, :2] - motion.command[:, :2]).square().sum(1) / 0.25)

    def reward_turning(self, motion: Motion) -> Tensor:
        """1 at the commanded turning rate, and 0.37 at 0.35 rad/s from it."""
        return torch.exp(-(motion.angular_velocity[:, 2] - motion.command[:, 2]).square() / 0.125)

    def reward_speed_error(self, motion: Motion) -> Tensor:
        """In m/s. Unlike `speed`, it is as steep far from the command as near it."""
        return (motion.velocity[:, :2] - motion.command[:, :2]).square().sum(1).sqrt()

    def reward_yaw_error(self, motion: Motion) -> Tensor:
        """In rad/s."""
        return (motion.angular_velocity[:, 2] - motion.command[:, 2]).abs()

    def reward_gait(self, motion: Motion) -> Tensor:
        """The share of feet that follow the clock: lifted to `step_height` in a swing, and planted in a stance."""
        too_low = (self.step_height * motion.swing - motion.foot_heights).clamp(min=0)
        too_high = (motion.foot_heights - 1.25 * self.step_height).clamp(min=0)
        lifted = torch.exp(-(too_low.square() + too_high.square()) / (0.6 * self.step_height) ** 2)
        planted = torch.exp(-motion.foot_velocities[..., :2].square().sum(2) / 0.05)
        swinging = (0.5 + motion.swing).clamp(0, 1)
        return torch.where(motion.contacts, (1 - swinging) * planted, swinging * lifted).mean(1)

    def reward_tilt(self, motion: Motion) -> Tensor:
        """The squared sine of the trunk's tilt."""
        return motion.gravity[:, :2].square().sum(1)

    def reward_height(self, motion: Motion) -> Tensor:
        """The squared distance of the trunk from its height at home."""
        return motion.height.square()

    def reward_bounce(self, motion: Motion) -> Tensor:
        """The trunk's squared vertical speed."""
        return motion.velocity[:, 2].square()

    def reward_wobble(self, motion: Motion) -> Tensor:
        """The trunk's squared rates of roll and pitch."""
        return motion.angular_velocity[:, :2].square().sum(1)

    def reward_landing(self, motion: Motion) -> Tensor:
        """The squared speeds at which feet hit the ground."""
        return motion.landing_speeds.square().sum(1)

    def reward_march(self, motion: Motion) -> Tensor:
        """From -1 to 1: the servos' targets draw up the swinging legs. It pays before a foot has left the ground."""
        rises = (motion.last_action[:, None] * self.foot_rises).sum(2)
        return (motion.swing * ((rises - rises.mean(1, keepdim=True)) / (0.5 * self.step_height)).clamp(-1, 1)).mean(1)

    def reward_clearance(self, motion: Motion) -> Tensor:
        """The swinging feet's heights, as shares of `step_height`, less those of the others."""
        return (motion.swing * (motion.foot_heights / self.step_height).clamp(0, 1)).mean(1)

    def reward_foot_tilt(self, motion: Motion) -> Tensor:
        """For flat feet: the squared sines of their tilts."""
        return motion.foot_tilts.sum(1)

    def reward_narrow_stance(self, motion: Motion) -> Tensor:
        """By what share of their width at home the left and right feet are closer than 80% of it."""
        return (0.8 - (motion.foot_positions[..., 1] * self.stance_weights).sum(1)).clamp(min=0)

    def reward_splay(self, motion: Motion) -> Tensor:
        """The squared offsets of the joints that roll and yaw."""
        return (motion.joint_offsets.square() * self.is_sideways).sum(1)
