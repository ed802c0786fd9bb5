"""The layout of the vector that an agent is given, where an observation has an action mask or images.

It is [action mask | frames, oldest first | the observation's other columns]. Only the last part is normalised, and
what only critics see stays at its end. With no mask and no images, it is the flat observation itself.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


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


class InputLayout(NamedTuple):
    """A frame is all of an observation's images, side by side."""

    mask_size: int = 0
    """The number of choices, over all of an action's dimensions, if actions are masked."""
    mask_start: int | None = None
    """The mask's first column in the flat observation, if it is part of that."""
    images: tuple[Image, ...] = ()
    frame_stack: int = 1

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
        return self.prefix_size - self.frame_size

    @property
    def history_size(self) -> int:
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

    def stack(self, arranged: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        """Insert the earlier frames, and return the next `history` too. An episode's first frame is repeated."""
        if self.frame_stack == 1:
            return arranged, history
        mask, frame, rest = self.split(arranged)
        earlier = torch.where(history[:, :1] > 0, history[:, 1:], frame.repeat(1, self.frame_stack - 1))
        begun = torch.ones_like(history[:, :1])
        return torch.cat([mask, earlier, frame, rest], 1), torch.cat([begun, earlier[:, self.frame_size :], frame], 1)

    def split(self, inputs: Tensor, frames: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """Cut inputs that hold this many frames into the mask, the frames and the rest."""
        end = self.mask_size + frames * self.frame_size
        return inputs[..., : self.mask_size], inputs[..., self.mask_size : end], inputs[..., end:]
