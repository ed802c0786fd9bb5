"""What the loop asks of an algorithm."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from noeira_cli.replay.uniform import Batch


class Agent(nn.Module, ABC):
    """An algorithm: no loop, no logging and no choice of device.

    Its constructor starts with `(observation_size, actions, network)`. `act` and `update` run
    inside kernels, so they keep all state in parameters and buffers, change it in place, and never
    read a tensor's value. `step` is the run's count of environment steps, on the device.
    """

    discrete: ClassVar[bool]
    """Whether it chooses among actions, or gives continuous ones in [-1, 1]."""
    metrics: ClassVar[tuple[str, ...]]
    """The names of the values that `update` returns."""
    batch_size: int

    @abstractmethod
    def act(self, obs: Tensor, step: Tensor) -> Tensor:
        """Exploring actions for a batch of observations."""

    @abstractmethod
    def update(self, batch: Batch, step: Tensor) -> dict[str, Tensor]:
        """Learn from one batch, and return scalars to log."""

    @abstractmethod
    def greedy(self) -> nn.Module:
        """The module that maps observations to deterministic actions. It shares the weights."""
