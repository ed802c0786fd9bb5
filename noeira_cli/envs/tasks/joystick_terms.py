"""The parts that the `joystick` task is built from: its commands, delay and sensor noise, its reward and its success.

Each term of the reward is a method `reward_NAME` of `JoystickRewards`, weighted by `env.rewards.NAME`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.task import constant
from noeira_cli.errors import UsageError, suggest

_NON_ZERO = (0.9, 0.5, 0.5)
"""How often each part of a command is drawn, rather than 0. So some commands go straight."""
_STANDING = 0.1
"""The share of commands that are to stand, if the ranges allow that."""
MAX_SPEED_ERROR, MAX_YAW_ERROR = 0.25, 0.15
"""The most that an episode's mean errors may be, in m/s and rad/s."""
LEAST_PROGRESS = 0.5
"""The share of the commanded motion that it must make. Without this, standing would follow every slow command."""
_GREEN, _RED = (0.1, 0.8, 0.2, 1), (1, 0.2, 0.15, 1)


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


class Following(nn.Module):
    """Judges each episode so far. It is a success if the robot has followed its commands, and has not fallen."""

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.margins: Tensor = nn.Buffer(torch.zeros(num_envs, 3))
        """Summed over the episode's steps, by how much it has met each of the three conditions."""

    def reset(self, mask: Tensor) -> None:
        """Begin a new episode where `mask` is true."""
        self.margins = self.margins.masked_fill(mask[:, None], 0)

    def forward(self, motion: Motion, speed_error: Tensor, yaw_error: Tensor) -> Tensor:
        """Count one step. Returns whether each episode would be a success if it ended now."""
        actual = torch.cat([motion.velocity[:, :2], motion.angular_velocity[:, 2:]], dim=1)
        progress = ((actual - LEAST_PROGRESS * motion.command) * motion.command).sum(1)
        margins = [MAX_SPEED_ERROR - speed_error, MAX_YAW_ERROR - yaw_error, progress]
        self.margins = self.margins + torch.stack(margins, dim=1)
        return (self.margins >= 0).all(1) & ~motion.fell


class Commands(nn.Module):
    """Forward speed, leftward speed and turning rate. Each step draws a new command with the probability `chance`."""

    def __init__(self, num_envs: int, ranges: Sequence[Sequence[float]], chance: float) -> None:
        super().__init__()
        self.chance, self.standing = chance, _STANDING * all(low <= 0 <= high for low, high in ranges)
        shares = [share if low <= 0 <= high else 1.0 for share, (low, high) in zip(_NON_ZERO, ranges, strict=True)]
        self.current: Tensor = nn.Buffer(torch.zeros(num_envs, 3))
        self.limits = constant(list(zip(*ranges, strict=True)), torch.float32)
        self.non_zero = constant(shares, torch.float32)

    def reset(self, mask: Tensor) -> None:
        """Draw new commands where `mask` is true."""
        low, high = self.limits
        drawn = (low + (high - low) * torch.rand_like(self.current)) * (torch.rand_like(self.current) < self.non_zero)
        moves = torch.rand_like(self.current[:, :1]) >= self.standing
        self.current = torch.where(mask[:, None], drawn * moves, self.current)

    def advance(self) -> None:
        """Let one step pass."""
        self.reset(torch.rand(len(self.current), device=self.current.device) < self.chance)

    def moving(self) -> Tensor:
        """[num_envs, 1]: false where the command is to stand."""
        return self.current.abs().sum(1, keepdim=True) > 0

    def arrows(self, origin: np.ndarray, yaw: float, actual: Sequence[float]) -> np.ndarray:
        """Draw the first environment's command in green, and under it the `actual` motion in red.

        One arrow shows the velocity. The other, ahead of it, points to the side that the nose turns to.
        """
        ahead, left = np.array([[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0]])
        command = self.current[0].tolist()
        rows = []
        for (forward, sideways, turning), colour, lift in ((command, _GREEN, 0.04), (actual, _RED, 0)):
            start = origin + np.array([0, 0, lift])
            nose = start + 0.3 * ahead - np.array([0, 0, 0.1])
            rows.append([*start, *(start + 0.5 * (forward * ahead + sideways * left)), *colour])
            rows.append([*nose, *(nose + 0.3 * turning * left), *colour])
        return np.array(rows)


class ActionDelay(nn.Module):
    """Delays actions by a number of steps that each episode draws from the range `steps`.

    A delay of part of a step blends two actions, in the shares of the step for which each would apply.
    """

    def __init__(self, num_envs: int, width: int, steps: Sequence[float]) -> None:
        super().__init__()
        self.least, self.most = steps
        self.queue: Tensor = nn.Buffer(torch.zeros(num_envs, math.ceil(self.most) + 1, width))
        """The latest actions, newest first."""
        self.lag: Tensor = nn.Buffer(torch.zeros(num_envs))

    def reset(self, mask: Tensor) -> None:
        """Empty the queue, and draw a new delay, where `mask` is true."""
        self.queue = self.queue.masked_fill(mask[:, None, None], 0)
        self.lag = torch.where(mask, self.least + (self.most - self.least) * torch.rand_like(self.lag), self.lag)

    def latest(self) -> Tensor:
        """The last action that was given."""
        return self.queue[:, 0]

    def forward(self, action: Tensor) -> Tensor:
        self.queue = torch.cat([action[:, None], self.queue[:, :-1]], dim=1)
        ages = torch.arange(self.queue.shape[1], device=action.device)
        shares = (1 - (ages - self.lag[:, None]).abs()).clamp(min=0)
        return (shares[..., None] * self.queue).sum(1)


class SensorNoise(nn.Module):
    """Adds uniform noise, within ± each sensor's scale. It is drawn once a step, however often the task observes."""

    def __init__(self, num_envs: int, joints: int, scales: Mapping[str, float]) -> None:
        super().__init__()
        self.widths = {"angular_velocity": 3, "gravity": 3, "joint_offsets": joints, "joint_speeds": joints}
        for name in scales.keys() - self.widths.keys():
            raise UsageError(f"There is no setting env.noise.{name}. {suggest(name, self.widths, 'env.noise.')}")
        self.scales = scales
        self.drawn: Tensor = nn.Buffer(torch.zeros(num_envs, sum(self.widths.values())))

    def reset(self, mask: Tensor) -> None:
        """Draw afresh where `mask` is true."""
        self.drawn = torch.where(mask[:, None], 2 * torch.rand_like(self.drawn) - 1, self.drawn)

    def advance(self) -> None:
        """Draw for the next step."""
        self.drawn = 2 * torch.rand_like(self.drawn) - 1

    def forward(self, true: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parts = zip(self.widths, self.drawn.split(list(self.widths.values()), dim=1), strict=True)
        return {name: true[name] + self.scales.get(name, 0) * noise for name, noise in parts}
