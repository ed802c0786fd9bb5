"""The `joystick` task's commands, and whether an episode has followed them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.task import constant
from noeira_cli.envs.tasks.joystick_terms import Motion

_NON_ZERO = (0.9, 0.5, 0.5)
"""How often each part of a command is drawn, rather than 0. So some commands go straight."""
_STANDING = 0.1
"""The share of commands that are to stand, if the ranges allow that."""
MAX_SPEED_ERROR, MAX_YAW_ERROR = 0.25, 0.15
"""The most that an episode's mean errors may be, in m/s and rad/s."""
LEAST_PROGRESS = 0.5
"""The share of the commanded motion that it must make. Without this, standing would follow every slow command."""
_GREEN, _RED = (0.1, 0.8, 0.2, 1), (1, 0.2, 0.15, 1)


class Following(nn.Module):
    """Judges each episode so far. It is a success if the robot has followed its commands, and has not fallen."""

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.margins: Tensor = nn.Buffer(torch.zeros(num_envs, 3))
        """Summed over the episode's steps, by how much it has met each of the three conditions."""

    def reset(self, mask: Tensor) -> None:
        """Begin a new episode where `mask` is true."""
        self.margins = self.margins.masked_fill(mask[:, None], 0)

    def progress(self) -> Tensor:
        """Above 0 where an episode has made over half of the commanded motion, and below where it has not."""
        return self.margins[:, 2]

    def forward(self, motion: Motion, speed_error: Tensor, yaw_error: Tensor) -> Tensor:
        """Count one step. Returns whether each episode would be a success if it ended now."""
        actual = torch.cat([motion.velocity[:, :2], motion.angular_velocity[:, 2:]], dim=1)
        progress = ((actual - LEAST_PROGRESS * motion.command) * motion.command).sum(1)
        margins = [MAX_SPEED_ERROR - speed_error, MAX_YAW_ERROR - yaw_error, progress]
        self.margins = self.margins + torch.stack(margins, dim=1)
        return (self.margins >= 0).all(1) & ~motion.fell


class Commands(nn.Module):
    """Forward speed, leftward speed and turning rate. `ranges` are those at the end of any curriculum."""

    def __init__(self, num_envs: int, ranges: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.standing = _STANDING * all(low <= 0 <= high for low, high in ranges)
        shares = [share if low <= 0 <= high else 1.0 for share, (low, high) in zip(_NON_ZERO, ranges, strict=True)]
        self.current: Tensor = nn.Buffer(torch.zeros(num_envs, 3))
        self.non_zero = constant(shares, torch.float32)

    def draw(self, mask: Tensor, ranges: Sequence[Sequence[Any]]) -> None:
        """Draw new commands from these three ranges, where `mask` is true."""
        parts = zip(ranges, torch.rand_like(self.current).unbind(1), strict=True)
        drawn = torch.stack([low + (high - low) * share for (low, high), share in parts], dim=1)
        drawn = drawn * (torch.rand_like(self.current) < self.non_zero)
        moves = torch.rand_like(self.current[:, :1]) >= self.standing
        self.current = torch.where(mask[:, None], drawn * moves, self.current)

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
