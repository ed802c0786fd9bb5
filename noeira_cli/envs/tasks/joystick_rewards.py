"""The terms of the `joystick` task's reward. Each is a method `reward_NAME`, weighted by `env.rewards.NAME`."""

from typing import NamedTuple

import torch
from torch import Tensor


class Motion(NamedTuple):
    """The truth about one step, with environments on axis 0. Vectors are in the trunk's frame: forward, left, up."""

    command: Tensor
    """Forward and leftward speed in m/s, and the turning rate in rad/s."""
    velocity: Tensor
    angular_velocity: Tensor
    gravity: Tensor
    """A unit vector."""
    height: Tensor
    """The trunk's, above the ground under it, less its height at home."""
    joint_offsets: Tensor
    """From the home pose."""
    joint_speeds: Tensor
    joint_excess: Tensor
    """How far each joint is outside the middle 95% of its range."""
    torques: Tensor
    action_change: Tensor
    """Each servo's target less its previous one."""
    foot_heights: Tensor
    foot_velocities: Tensor
    """[environments, feet, 3], in the world's frame."""
    contacts: Tensor
    landing_speeds: Tensor
    """For a foot that has just landed, its speed in the step before. Otherwise 0."""
    swing: Tensor
    """Where the gait clock wants each foot: 1 at the top of its swing, and -1 in mid-stance or when told to stand."""
    fell: Tensor


class JoystickRewards:
    """Each term gives [num_envs] values of 0 or more. A cost has a negative weight."""

    step_height: float

    def reward_speed(self, motion: Motion) -> Tensor:
        """1 at the commanded speed, and 0.37 at 0.5 m/s from it."""
        return torch.exp(-(motion.velocity[:, :2] - motion.command[:, :2]).square().sum(1) / 0.25)

    def reward_turning(self, motion: Motion) -> Tensor:
        """1 at the commanded turning rate, and 0.37 at 0.35 rad/s from it."""
        return torch.exp(-(motion.angular_velocity[:, 2] - motion.command[:, 2]).square() / 0.125)

    def reward_gait(self, motion: Motion) -> Tensor:
        """The share of feet that follow the clock: lifted to `step_height` in a swing, and planted in a stance."""
        too_low = (self.step_height * motion.swing - motion.foot_heights).clamp(min=0)
        too_high = (motion.foot_heights - 1.25 * self.step_height).clamp(min=0)
        lifted = torch.exp(-(too_low.square() + too_high.square()) / (0.6 * self.step_height) ** 2)
        planted = torch.exp(-motion.foot_velocities[..., :2].square().sum(2) / 0.05)
        swinging = (0.5 + motion.swing).clamp(0, 1)
        return torch.where(motion.contacts, (1 - swinging) * planted, swinging * lifted).mean(1)

    def reward_pose(self, motion: Motion) -> Tensor:
        """1 in the home pose."""
        return torch.exp(-8 * motion.joint_offsets.square().mean(1))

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

    def reward_action_rate(self, motion: Motion) -> Tensor:
        """The squared change in the servos' targets."""
        return motion.action_change.square().sum(1)

    def reward_torque(self, motion: Motion) -> Tensor:
        """The squared torques."""
        return motion.torques.square().sum(1)

    def reward_joint_limits(self, motion: Motion) -> Tensor:
        """How far the joints are into the ends of their ranges."""
        return motion.joint_excess.sum(1)

    def reward_landing(self, motion: Motion) -> Tensor:
        """The squared speeds at which feet hit the ground."""
        return motion.landing_speeds.square().sum(1)
