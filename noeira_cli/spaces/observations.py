"""The one description of a task's observations, from the environment's own arrays to an agent's input.

That input is [action mask | frames, oldest first | earlier steps' other columns, oldest first | the other columns].
Only the last two parts are normalised, and what only critics see stays at the end. With no mask, no images and no
history, it is the flat observation itself.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from noeira_cli.spaces.parts import (
    ACTION_MASK,
    Part,
    Parts,
    find_part,
    groups_in,
    mask_size,
    parts_of,
    seen_by_actor,
    source_of,
)

Channels = Literal["auto", "first", "last"]
_SMALLEST_SIDE = 5


class Image(NamedTuple):
    """An image within the flat observation, from the column `start`."""

    name: str
    start: int
    axes: tuple[int, int, int, int]
    """Its shape, as (channels before, rows, columns, channels after)."""
    scale: float
    """What brings its values into 0 to 1."""
    whole: bool
    """Whether its values fit in bytes."""

    @property
    def size(self) -> int:
        """The number of its columns."""
        return math.prod(self.axes)


class Observations(NamedTuple):
    """Build it with `of`. A frame is all of an observation's images, side by side."""

    parts: Parts = ()
    """The arrays as the environment itself gives them."""
    groups: Parts = ()
    """If a batch is a dict: its groups, with those that only critics see last."""
    mask_size: int = 0
    """The number of choices, over all of an action's dimensions, if actions are masked."""
    mask_start: int | None = None
    """The mask's first column in the flat observation, if it is part of that."""
    images: tuple[Image, ...] = ()
    """Those that go to an image encoder."""
    frame_stack: int = 1
    history: int = 1
    """How many steps' other columns the actor is given."""

    @classmethod
    def of(cls, space: Space, masked_actions: Space | None = None) -> "Observations":
        """Describe a task's observation space. With `masked_actions`, the input begins with a mask over those."""
        described = cls(parts_of(source_of(space) or space), groups_in(space))
        if masked_actions is None:
            return described
        part = mask_part(space, masked_actions)
        return described._replace(mask_size=mask_size(masked_actions), mask_start=None if part is None else part.start)

    def find_images(self, channels: Channels = "auto") -> tuple[Image, ...]:
        """The actor's pictures or, if it has none, all its arrays of 2 to 4 axes, such as a board of floats."""
        grids = [part for part in self.parts if _is_grid(part.space) and not part.critic_only]
        return tuple(_image(part, channels) for part in [part for part in grids if is_picture(part.space)] or grids)

    @property
    def has_pictures(self) -> bool:
        """Whether the actor sees an array that could only be meant as a picture."""
        return any(is_picture(part.space) and not part.critic_only for part in self.parts)

    @property
    def frame_size(self) -> int:
        """The width of one frame."""
        return sum(image.size for image in self.images)

    @property
    def frame_dtype(self) -> torch.dtype:
        """The dtype in which frames are stored."""
        return torch.uint8 if all(image.whole for image in self.images) else torch.float32

    @property
    def prefix_size(self) -> int:
        """The width of the mask and the stacked frames."""
        return self.mask_size + self.frame_stack * self.frame_size

    @property
    def added_size(self) -> int:
        """How much wider the agent's input is than the flat observation."""
        return self.prefix_size - self.frame_size + self.earlier_size

    @property
    def recalled_size(self) -> int:
        """The width of one step's columns that are neither images nor for critics alone."""
        return sum(part.size for part in self.parts if not part.critic_only) - self.frame_size

    @property
    def earlier_size(self) -> int:
        """The width of the earlier steps' columns."""
        return (self.history - 1) * self.recalled_size

    @property
    def past_size(self) -> int:
        """The width of what `recall` remembers: 1 once an episode has begun, and then the earlier steps' columns."""
        return self.earlier_size and 1 + self.earlier_size

    @property
    def stack_size(self) -> int:
        """The width of what `stack` remembers: 1 once an episode has begun, and then the earlier frames."""
        return 1 + (self.frame_stack - 1) * self.frame_size if self.frame_stack > 1 else 0

    def arrange(self, flat: Tensor, mask: Tensor | None = None) -> Tensor:
        """Reorder flat observations, [B, O], into [mask | one frame | other columns]."""
        if not self.prefix_size:
            return flat
        parts = []
        if self.mask_size:
            legal = self.mask_in(flat) if mask is None else mask
            parts.append((legal != 0).to(flat.dtype))
        parts += [flat[:, image.start : image.start + image.size] for image in self.images]
        starts = [0, *(image.start + image.size for image in self.images)]
        stops = [*(image.start for image in self.images), flat.shape[1]]
        parts += [flat[:, start:stop] for start, stop in zip(starts, stops, strict=True) if start < stop]
        return torch.cat(parts, dim=1) if len(parts) > 1 else flat

    def mask_in(self, flat: Tensor) -> Tensor:
        """The columns of flat observations that hold the mask."""
        assert self.mask_start is not None
        return flat[:, self.mask_start : self.mask_start + self.mask_size]

    def recall(self, arranged: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """Insert the earlier steps' other columns, and return the next `past` too. An episode's first are repeated."""
        return _insert_earlier(arranged, past, self.mask_size + self.frame_size, self.recalled_size)

    def stack(self, arranged: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Insert the earlier frames, and return the next `frames` too. Call it after `recall`."""
        return _insert_earlier(arranged, frames, self.mask_size, self.frame_size)

    def remember(self, arranged: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Both `recall` and `stack`. `memory` starts with the frames and then the past. Returns their next values."""
        recalled, past = self.recall(arranged, memory[:, self.stack_size : self.stack_size + self.past_size])
        stacked, frames = self.stack(recalled, memory[:, : self.stack_size])
        return stacked, torch.cat([frames, past], 1) if self.past_size else frames

    def split(self, inputs: Tensor, frames: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """Cut inputs that hold this many frames into the mask, the frames and the rest."""
        end = self.mask_size + frames * self.frame_size
        return inputs[..., : self.mask_size], inputs[..., self.mask_size : end], inputs[..., end:]


def _insert_earlier(row: Tensor, memory: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Put the remembered values of the `width` columns from `start` before those columns."""
    if not memory.shape[1]:
        return row, memory
    newest, begun = row[:, start : start + width], memory[:, :1]
    earlier = torch.where(begun > 0, memory[:, 1:], newest.repeat(1, (memory.shape[1] - 1) // width))
    wider = [part for part in (row[:, :start], earlier, row[:, start:]) if part.shape[1]]
    return torch.cat(wider, 1), torch.cat([torch.ones_like(begun), torch.cat([earlier, newest], 1)[:, width:]], 1)


def is_picture(space: Space) -> bool:
    """Whether it is bytes or flags, in 2 to 4 axes, with rows and columns enough for a convolution."""
    if not _is_grid(space) or not _holds_bytes(space):
        return False
    return min(_axes(space.shape or (), "auto")[1:3]) >= _SMALLEST_SIDE


def _is_grid(space: Space) -> bool:
    return isinstance(space, Box | MultiBinary) and 2 <= len(space.shape) <= 4


def _holds_bytes(space: Space) -> bool:
    return isinstance(space, MultiBinary) or space.dtype in (np.uint8, np.bool_)


def _image(part: Part, channels: Channels) -> Image:
    highest = float(np.max(getattr(part.space, "high", 1)))
    scale = 1 / highest if 1 < highest <= 2**16 else 1.0
    return Image(part.name, part.start, _axes(part.space.shape, channels), scale, _holds_bytes(part.space))


def _axes(shape: tuple[int, ...], channels: Channels) -> tuple[int, int, int, int]:
    """(Channels before, rows, columns, channels after). Rows and columns are the equal or the longer sides."""
    if len(shape) == 2:
        return 1, *shape, 1
    first, middle, last = shape[-3:]
    if channels == "auto":
        channels = "last" if first == middle or (middle != last and last <= first) else "first"
    frames = math.prod(shape[:-3])
    return (frames, first, middle, last) if channels == "last" else (frames * first, middle, last, 1)


def mask_part(observation_space: Space, action_space: Space) -> Part | None:
    """Return the part of the actor's observation that is its action mask, or None."""
    part = find_part(source_of(observation_space) or seen_by_actor(observation_space), ACTION_MASK)
    return part if part and not part.one_hot and part.size == mask_size(action_space) else None
