"""What goes into a store of experience, and what the loop asks of one."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor, nn


class Layout(NamedTuple):
    """The shape of the experience that an agent needs kept."""

    copies: int
    """How many transitions arrive together."""
    observation_size: int
    action_size: int
    span: int = 1
    """The steps in a sequence or a rollout."""
    segment: int = 1
    """The steps between the memories that a rollout keeps."""
    memory_size: int = 0
    offload: bool = False
    """Whether a rollout keeps its observations on the host."""


class Transitions(NamedTuple):
    """One step of every environment. `next_obs` is the true successor, from before any reset."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    done: Tensor
    """The episode ended, by termination or by a time limit."""
    valid: Tensor
    """False where the simulation diverged, or the agent was out of the game."""


class Replay(nn.Module, ABC):
    """Its bulk is in buffers that are not persistent: checkpoints write those to a file of their own."""

    kind: ClassVar[str]
    """What it gives: transitions, sequences or rollouts. An agent names the kind that it needs."""
    sized_by: ClassVar[str] = "replay.capacity"
    """The setting to lower when it does not fit in memory."""

    @abstractmethod
    def bulk(self) -> list[Tensor]:
        """Contiguous views of all that is in use and not in the state dict. It may read the device."""

    @abstractmethod
    def clear(self) -> None:
        """Forget everything."""
