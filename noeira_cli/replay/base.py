"""The base class of replay and rollout buffers, and the types that describe their contents."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from noeira_cli.inputs import InputLayout
from noeira_cli.observations import Groups


class Layout(NamedTuple):
    """The shape of the experience that an agent needs stored."""

    copies: int
    """The number of transitions that arrive at each step: environments times agents."""
    observation_size: int
    action_size: int
    span: int = 1
    """The steps in a sequence or a rollout."""
    segment: int = 1
    """A rollout stores the recurrent state once in this many steps."""
    memory_size: int = 0
    offload: bool = False
    """Whether a rollout keeps its observations on the host."""
    groups: Groups = ()
    """If observations arrive in groups, the groups to keep."""
    inputs: InputLayout = InputLayout()
    """Where a flat observation has its action mask and frames."""

    def observation_column(self, *steps: int) -> int | tuple[int, ...]:
        """Return a `Ring` column's width for one observation, or `steps` of them. For groups, return `steps`."""
        return steps if self.groups else math.prod(steps) * self.observation_size


class Transitions(NamedTuple):
    """One step of every environment. `next_obs` is the true successor, from before any reset."""

    obs: Any
    action: Tensor
    reward: Tensor
    next_obs: Any
    terminated: Tensor
    done: Tensor
    """The episode ended, by termination or by a time limit."""
    valid: Tensor
    """False where the simulation diverged, or the agent was out of the game."""


class Replay(nn.Module, ABC):
    """A store of experience. Its large buffers are not persistent: checkpoints write them to a separate file."""

    kind: ClassVar[str]
    """What it stores: transitions, sequences or rollouts. It must match the agent's `replay_kind`."""
    sized_by: ClassVar[str] = "replay.capacity"
    """The setting to lower when it does not fit in memory."""

    @abstractmethod
    def bulk(self) -> list[Tensor]:
        """Return the tensors to save: contiguous views of the large buffers' used parts. It may read the device."""

    @abstractmethod
    def clear(self) -> None:
        """Discard all stored experience."""

    def untouched_bytes(self) -> int:
        """Return the bytes that it has reserved, but that the operating system only commits as it fills."""
        return 0
