"""What goes into a store of experience, and what the loop asks of one."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from noeira_cli.observations import Groups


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
    groups: Groups = ()
    """If observations arrive in groups, the groups to keep."""

    def observation_column(self, *steps: int) -> int | tuple[int, ...]:
        """For a `Ring`: the width of one observation, or of `steps` of them. For groups it is `steps` itself."""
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
    """What it gives: transitions, sequences or rollouts. An agent names the kind that it needs."""
    sized_by: ClassVar[str] = "replay.capacity"
    """The setting to lower when it does not fit in memory."""

    @abstractmethod
    def bulk(self) -> list[Tensor]:
        """The replay file's tensors: contiguous views of the large buffers' used parts. It may read the device."""

    @abstractmethod
    def clear(self) -> None:
        """Forget everything."""

    def untouched_bytes(self) -> int:
        """Memory that it has reserved, and that the system only provides as it fills."""
        return 0
