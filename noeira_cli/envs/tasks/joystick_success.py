"""Whether a `joystick` episode is a success: the robot has followed its commands, and has not fallen."""

import torch
from torch import Tensor, nn

from noeira_cli.envs.tasks.joystick_rewards import Motion

MAX_SPEED_ERROR, MAX_YAW_ERROR = 0.25, 0.15
"""The most that an episode's mean errors may be, in m/s and rad/s."""
LEAST_PROGRESS = 0.5
"""The share of the commanded motion that it must make. Without this, standing would follow every slow command."""


class Following(nn.Module):
    """Judges each episode so far."""

    margins: Tensor
    """[num_envs, 3]: summed over the episode's steps, by how much it has met each of the three conditions."""

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.register_buffer("margins", torch.zeros(num_envs, 3))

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
