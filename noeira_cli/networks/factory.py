"""What an agent builds its networks with."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

Network = Callable[[int, int], nn.Module]
"""Builds a module from its numbers of inputs and outputs."""


class Networks(NamedTuple):
    """The `network` settings, ready to use."""

    actor: Network
    critic: Network
    """For everything that is not an actor."""
    normalize_obs: bool = False
