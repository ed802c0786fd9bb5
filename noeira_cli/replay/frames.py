"""Keeps each frame once, so that a replay's rows hold only the numbers of their frames."""

import math

import torch
from torch import Tensor

from noeira_cli.replay.base import ExperienceStore, Layout
from noeira_cli.spaces.observations import Observations

SPARE_SHARE = 0.1
"""The room for the last frames of truncated episodes, as a share of the replay's capacity."""
_DIGIT = 2**20
"""A frame's number is stored as two digits of this size, which float32 holds exactly."""


def with_frame_numbers(layout: Layout) -> Layout:
    """The layout of a replay whose observations hold frame numbers in place of frames."""
    inputs = layout.observations
    return layout._replace(observation_size=layout.observation_size + inputs.frame_stack * (2 - inputs.frame_size))


class FrameStore(ExperienceStore):
    """A ring of frames, numbered in the order in which they were written.

    A step adds one frame, and a truncated episode one more. Where those outgrow the spare room, the replay's oldest
    rows outlive their frames, and `expand` marks them.
    """

    frames: Tensor
    written: Tensor
    recent: Tensor
    continues: Tensor

    def __init__(self, inputs: Observations, copies: int, transitions: int, span: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.capacity = math.ceil((1 + SPARE_SHARE) * transitions) + 2 * copies * (inputs.frame_stack + span)
        # As in `Ring`: memory is only touched as it fills, and frames that are not kept go to a spare row.
        frames = torch.empty(self.capacity + 1, inputs.frame_size, dtype=inputs.frame_dtype)
        frames[0] = 0
        self.register_buffer("frames", frames, persistent=False)
        self.register_buffer("written", torch.zeros((), dtype=torch.int64))
        self.register_buffer("recent", torch.zeros(copies, inputs.frame_stack, dtype=torch.int64))
        self.register_buffer("continues", torch.zeros(copies, dtype=torch.bool))

    def add(self, obs: Tensor, next_obs: Tensor, terminated: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        """Store a step's new frames. Returns both observations with a stack of frame numbers for their frame."""
        (mask, frame, rest), (next_mask, next_frame, next_rest) = map(self.inputs.split, (obs, next_obs))
        stack = torch.where(self.continues[:, None], self.recent, self._write(frame, ~self.continues)[:, None])
        # Nothing is learned from the frame after a termination, so the one before stands in for it.
        newest = torch.where(terminated, stack[:, -1], self._write(next_frame, ~terminated))
        next_stack = torch.cat([stack[:, 1:], newest[:, None]], dim=1)
        numbered = _join(mask, stack, rest), _join(next_mask, next_stack, next_rest)
        self.recent.copy_(next_stack)
        self.continues.copy_(~done)
        return numbered

    def _write(self, frames: Tensor, keep: Tensor) -> Tensor:
        number = self.written + keep.cumsum(0) - 1
        self.frames[torch.where(keep, number % self.capacity, self.capacity)] = frames.to(self.frames.dtype)
        self.written += keep.sum()
        return number

    def expand(self, numbered: Tensor) -> tuple[Tensor, Tensor]:
        """Put the stacked frames into sampled observations. Also returns whether each still has all its frames."""
        count = self.inputs.frame_stack
        widths = [self.inputs.mask_size, count, count]
        mask, high, low, rest = numbered.split([*widths, numbered.shape[1] - sum(widths)], dim=1)
        number = high.long() * _DIGIT + low.long()
        frames = self.frames[number % self.capacity].flatten(1).float()
        return torch.cat([mask, frames, rest], dim=1), self.written - number[:, 0] <= self.capacity

    def saved_tensors(self) -> list[Tensor]:
        return [self.frames[: min(int(self.written), self.capacity)]]

    def untouched_bytes(self) -> int:
        return self.frames.nbytes

    def end_episodes(self) -> None:
        """Take each environment's next observation as the first of an episode."""
        self.continues.zero_()

    def clear(self) -> None:
        for tensor in (self.written, self.recent, self.continues):
            tensor.zero_()


def _join(mask: Tensor, numbers: Tensor, rest: Tensor) -> Tensor:
    return torch.cat([mask, (numbers // _DIGIT).float(), (numbers % _DIGIT).float(), rest], dim=1)
