"""What stands between a `joystick` policy and its robot: the commands, the delay of actions and the sensors' noise."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from noeira_cli.errors import UsageError, suggest

_NON_ZERO = (0.9, 0.5, 0.5)
"""How often each part of a command is drawn, rather than 0. So some commands go straight."""
_STANDING = 0.1
"""The share of commands that are to stand, if the ranges allow that."""


class Commands(nn.Module):
    """Forward speed, leftward speed and turning rate. Each step draws a new command with the probability `chance`."""

    current: Tensor
    limits: Tensor
    non_zero: Tensor

    def __init__(self, num_envs: int, ranges: Sequence[Sequence[float]], chance: float) -> None:
        super().__init__()
        self.chance, self.standing = chance, _STANDING * all(low <= 0 <= high for low, high in ranges)
        shares = [share if low <= 0 <= high else 1.0 for share, (low, high) in zip(_NON_ZERO, ranges, strict=True)]
        self.register_buffer("current", torch.zeros(num_envs, 3))
        self.register_buffer("limits", torch.tensor(ranges, dtype=torch.float32).T.contiguous(), persistent=False)
        self.register_buffer("non_zero", torch.tensor(shares), persistent=False)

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


class ActionDelay(nn.Module):
    """Delays actions by a number of steps that each episode draws from the range `steps`.

    A delay of part of a step blends two actions, in the shares of the step for which each would apply.
    """

    queue: Tensor
    """The latest actions, newest first."""
    lag: Tensor

    def __init__(self, num_envs: int, width: int, steps: Sequence[float]) -> None:
        super().__init__()
        self.least, self.most = steps
        self.register_buffer("queue", torch.zeros(num_envs, math.ceil(self.most) + 1, width))
        self.register_buffer("lag", torch.zeros(num_envs))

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

    drawn: Tensor

    def __init__(self, num_envs: int, joints: int, scales: Mapping[str, float]) -> None:
        super().__init__()
        self.widths = {"angular_velocity": 3, "gravity": 3, "joint_offsets": joints, "joint_speeds": joints}
        for name in scales.keys() - self.widths.keys():
            raise UsageError(f"There is no setting env.noise.{name}. {suggest(name, self.widths, 'env.noise.')}")
        self.scales = scales
        self.register_buffer("drawn", torch.zeros(num_envs, sum(self.widths.values())))

    def reset(self, mask: Tensor) -> None:
        """Draw afresh where `mask` is true."""
        self.drawn = torch.where(mask[:, None], 2 * torch.rand_like(self.drawn) - 1, self.drawn)

    def advance(self) -> None:
        """Draw for the next step."""
        self.drawn = 2 * torch.rand_like(self.drawn) - 1

    def forward(self, true: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parts = zip(self.widths, self.drawn.split(list(self.widths.values()), dim=1), strict=True)
        return {name: true[name] + self.scales.get(name, 0) * noise for name, noise in parts}
