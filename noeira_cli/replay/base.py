"""The base class of replay and rollout buffers, and the types that describe their contents."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from noeira_cli.spaces.observations import Observations
from noeira_cli.spaces.parts import Parts


class Layout(NamedTuple):
    """The shape of the experience that an agent needs stored."""

    copies: int
    """The number of transitions that arrive at each step: environments times agents."""
    observation_size: int
    action_size: int
    span: int = 1
    """The steps in a sequence or a rollout."""
    segment: int = 1
    """The consecutive steps that are trained on together. A rollout stores the recurrent state at the first."""
    window: int = 0
    """If not 0, transitions are sampled as `Windows` of this many."""
    memory_size: int = 0
    offload: bool = False
    """Whether a rollout keeps its observations on the host."""
    groups: Parts = ()
    """If observations arrive in groups, the groups to keep."""
    observations: Observations = Observations()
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


class Goals(NamedTuple):
    """Where the goals lie in a stored observation, how they are rewarded, and whether they end an episode."""

    achieved: int
    desired: int
    shape: tuple[int, ...]
    reward: Callable[..., Tensor]
    """From a batch of achieved goals and one of desired goals to rewards, [B]."""
    on_device: bool
    """Whether `reward` can run inside a kernel."""
    task_device: torch.device
    """Where `reward` takes its tensors if it cannot."""
    terminated: Callable[..., Tensor] | None = None
    """As `reward`, to whether the episode ends there. Without it, that is told from the real episodes."""
    send_infos_to: Callable[[Callable[..., None]], None] | None = None
    """Subscribes to each step's `info`. Both functions then get a third argument, which fetches those of the batch."""


class ExperienceStore(nn.Module, ABC):
    """Holds experience. Its large buffers are not persistent: checkpoints write them to a separate file."""

    kind: ClassVar[str]
    """What it stores: transitions, sequences or rollouts. It must match the agent's `replay_kind`."""
    sized_by: ClassVar[str] = "replay.capacity"
    """The setting to lower when it does not fit in memory."""

    @abstractmethod
    def saved_tensors(self) -> list[Tensor]:
        """Return the tensors to save: contiguous views of the large buffers' used parts. It may read the device."""

    @abstractmethod
    def clear(self) -> None:
        """Discard all stored experience."""

    def untouched_bytes(self) -> int:
        """Return the bytes that it has reserved, but that the operating system only commits as it fills."""
        return 0


class Replay(ExperienceStore):
    """What an off-policy learner calls. It is built from a `Layout`, and the keys of the `replay` section."""

    capacity: int
    span: int
    """The most steps that one of its rows is made from."""
    changes_endings = False
    """Whether a transition that terminated may be sampled as one that goes on."""
    gives_steps = False
    """Whether its rows are plain transitions, one for each step, which `read` and `single_steps` give."""

    @abstractmethod
    def add(self, new: Transitions) -> Tensor:
        """Add one step of every environment. Returns the index of each row written."""

    @abstractmethod
    def sample(self, batch_size: int, gamma: float, step: Tensor) -> tuple[Any, Tensor]:
        """Sample a batch, and return it with the indices of its rows."""

    def learn(self, index: Tensor, logged: dict[str, Tensor]) -> None:
        """Update the priorities of the rows at `index` from an update's metrics. Uniform sampling has none."""

    def learned_tensors(self) -> list[Tensor]:
        """Those of the `saved_tensors` that `learn` changes."""
        return []

    def read(self, index: Tensor, gamma: float) -> Any:
        """Return the rows at `index` as a batch."""
        raise NotImplementedError

    def single_steps(self, copies: int) -> Iterator[Transitions]:
        """Yield the single steps of each of the `copies` that filled it, oldest first."""
        raise NotImplementedError

    @abstractmethod
    def end_episodes(self) -> None:
        """Mark each environment's newest step as the end of its episode."""

    def host_work(self) -> dict[str, Callable[[], None]]:
        """What must run on the host before each step's updates, by name."""
        return {}


class GoalReplay(Replay):
    """A replay that relabels goals. It is given flat observations, and `connect` is called before any step."""

    copies: int
    length: int
    """How many steps of each environment it holds."""
    reward_spec: str | None
    """The function that rewards goals, where that is not the task's own."""

    @abstractmethod
    def connect(self, goals: Goals, batches: int, batch_size: int) -> None:
        """Take the task's goals, and the number and size of the batches that follow each step."""
