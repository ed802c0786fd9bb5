"""Finds the images in an observation space, and which of their axes are rows, columns and channels."""

import math
from typing import Literal

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary

from noeira_cli.envs.leaves import Leaf, leaves_of
from noeira_cli.inputs import Image

Channels = Literal["auto", "first", "last"]
_SMALLEST_SIDE = 5


def is_picture(space: Space) -> bool:
    """Whether it is bytes or flags, in 2 to 4 axes, with rows and columns enough for a convolution."""
    if not _is_grid(space) or not _holds_bytes(space):
        return False
    return min(_axes(space.shape or (), "auto")[1:3]) >= _SMALLEST_SIDE


def images_in(space: Space, channels: Channels = "auto") -> tuple[Image, ...]:
    """Return the space's pictures or, if it has none, all its arrays of 2 to 4 axes, such as a board of floats."""
    leaves = leaves_of(space)
    found = [leaf for leaf in leaves if is_picture(leaf.space)] or [leaf for leaf in leaves if _is_grid(leaf.space)]
    return tuple(_image(leaf, channels) for leaf in found)


def _is_grid(space: Space) -> bool:
    return isinstance(space, Box | MultiBinary) and 2 <= len(space.shape) <= 4


def _holds_bytes(space: Space) -> bool:
    return isinstance(space, MultiBinary) or space.dtype in (np.uint8, np.bool_)


def _image(leaf: Leaf, channels: Channels) -> Image:
    highest = float(np.max(getattr(leaf.space, "high", 1)))
    scale = 1 / highest if 1 < highest <= 2**16 else 1.0
    return Image(leaf.name, leaf.start, _axes(leaf.space.shape, channels), scale, _holds_bytes(leaf.space))


def _axes(shape: tuple[int, ...], channels: Channels) -> tuple[int, int, int, int]:
    """(Channels before, rows, columns, channels after). Rows and columns are the equal or the longer sides."""
    if len(shape) == 2:
        return 1, *shape, 1
    first, middle, last = shape[-3:]
    if channels == "auto":
        channels = "last" if first == middle or (middle != last and last <= first) else "first"
    frames = math.prod(shape[:-3])
    return (frames, first, middle, last) if channels == "last" else (frames * first, middle, last, 1)
