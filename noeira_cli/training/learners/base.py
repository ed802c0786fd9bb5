"""What the loop asks of whatever acts and learns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.agents.base import Agent, mode
from noeira_cli.envs.spaces import actions_for
from noeira_cli.errors import RunError
from noeira_cli.kernels.runner import Kernel
from noeira_cli.observations import as_vector
from noeira_cli.replay.base import Replay
from noeira_cli.training.learners.meter import Meter
from noeira_cli.training.policies import Acting, Policy
from noeira_cli.training.settings import Settings

# Compiling a kernel takes up to half a minute. These many calls repay it, for a kernel of each weight.
# The choice rests on the settings alone, never on the cache, so one seed gives one result.
HEAVY, MEDIUM, WHOLE_STEP, LIGHT = 1_000, 8_000, 15_000, 60_000


class Outcome(NamedTuple):
    """What came of the last actions. The fields are those of `Transitions`."""

    obs: Any
    reward: Tensor
    next_obs: Any
    terminated: Tensor
    done: Tensor
    valid: Tensor


class Work(NamedTuple):
    """A kernel, and what decides how it is run."""

    kernel: Kernel
    rate: float
    """Its calls for each step of all environments."""
    compile_threshold: float | None
    """The calls that repay compiling it. None if it only runs eagerly."""


class Learner(nn.Module, ABC):
    """`act` and `store` run inside the collector's kernels. `work` names the learner's own."""

    learning_starts: int = 0
    """Until this step its actions are random, and it is not updated."""
    pretraining: int = 0
    """The updates that it needs before it first acts."""
    plans_actions: bool = False
    """Whether it acts by searching in a model, which is heavy work."""
    acting_compile_threshold: int = LIGHT
    overlaps: bool = False
    """Whether a step's updates can do without that step's own transitions."""
    unused_settings: tuple[str, ...] = ()
    """Keys that other learners read and this one does not. A run that sets one is warned."""
    ratio: str
    """In words, how much learning each sample gets."""
    first_update: int
    """The step at which it is first updated."""

    @abstractmethod
    def act(self, obs: Any, randomly: bool = False) -> Tensor:
        """Actions, in the task's units."""

    @abstractmethod
    def store(self, outcome: Outcome) -> None:
        """Keep what came of them."""

    @abstractmethod
    def work(self) -> dict[str, Work]:
        """Its kernels, by name."""

    @abstractmethod
    def plan(self, iteration: int, updates: int) -> tuple[list[str], int]:
        """The kernels to run after a step, and how many updates they make. `updates` counts those so far."""

    def plans(self) -> list[list[str]]:
        """What `plan` gives at most steps, and so is worth capturing whole."""
        return []

    @abstractmethod
    def agent_learners(self) -> list["AgentLearner"]:
        """The learner of each agent: this one, or its members."""

    def agents(self) -> list[Agent]:
        """Every agent that it trains."""
        return [learner.agent for learner in self.agent_learners()]

    @abstractmethod
    def policy(self) -> Acting:
        """What is evaluated. It shares the weights."""

    @abstractmethod
    def replay_tensors(self) -> list[Tensor]:
        """The experience that checkpoints write to a file of its own."""

    @abstractmethod
    def clear(self) -> None:
        """Forget that experience."""

    @abstractmethod
    def end_episodes(self) -> None:
        """The environments have been reset from outside."""

    @abstractmethod
    def take_means(self) -> dict[str, float]:
        """The metrics' means since they were last taken. It reads the device."""

    @abstractmethod
    def check_finite(self) -> None:
        """Raise if a logged value or any of an agent's state is not finite. It reads the device."""


class AgentLearner(Learner):
    """One agent with its replay, its memory and the run's step count, on their device."""

    step: Tensor
    memory: Tensor
    action: Tensor

    def __init__(self, agent: Agent, replay: Replay, spaces: tuple[Space, Space], settings: Settings) -> None:
        super().__init__()
        self.agent, self.replay, self.spaces, self.reduced = agent, replay, spaces, settings.precision == "bfloat16"
        self.actions, self.meter, layout = actions_for(spaces[1]), Meter(agent.metrics), agent.layout
        self.register_buffer("step", torch.zeros((), dtype=torch.int64))
        self.register_buffer("memory", torch.zeros(layout.copies, layout.memory_size))
        self.register_buffer("action", torch.zeros(layout.copies, layout.action_size), persistent=False)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Training mode, with gradients, at the run's precision."""
        with torch.enable_grad(), self.precision(), mode(self.agent, training=True):
            yield

    def precision(self) -> torch.autocast:
        """Mixed, if the run asks for it."""
        return torch.autocast(self.step.device.type, torch.bfloat16, self.reduced, cache_enabled=False)

    def vector(self, obs: Any) -> Tensor:
        """Observations as the agent's normaliser takes them."""
        return as_vector(obs, self.agent.problem.groups)

    def count_step(self, done: Tensor) -> None:
        """Advance the step count, and clear the memory of the episodes that ended."""
        if self.agent.layout.memory_size:
            self.memory.masked_fill_(done[:, None], 0)
        self.step += self.agent.problem.stride

    def agent_learners(self) -> list["AgentLearner"]:
        return [self]

    def policy(self) -> Policy:
        return Policy(self.agent, *self.spaces)

    def replay_tensors(self) -> list[Tensor]:
        return self.replay.bulk()

    def clear(self) -> None:
        self.replay.clear()

    def take_means(self) -> dict[str, float]:
        return self.meter.take_means()

    def check_finite(self) -> None:
        self.meter.check_finite()
        state = self.agent.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in state.values()]).tolist()
        if not all(finite):
            name = list(state)[finite.index(False)]
            raise RunError(f"{name} became non-finite by step {int(self.step)}. Try a lower learning rate.")
