"""The interface between the training loop and the agents: `Learner`, and its base for a single agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.agents.base import Agent, mode
from noeira_cli.envs.spaces import actions_for
from noeira_cli.errors import RunError
from noeira_cli.kernels.runner import Kernel
from noeira_cli.observations import as_vector, without_mask
from noeira_cli.replay.base import Replay
from noeira_cli.replay.frames import FrameStore
from noeira_cli.training.learners.meter import Meter
from noeira_cli.training.policies import Acting, Policy
from noeira_cli.training.settings import Settings

# Compiling for a GPU takes up to half a minute. It pays off after this many calls of a kernel of each cost.
# The choice depends only on the settings, never on the compile cache, so one seed gives one result.
HEAVY, MEDIUM, WHOLE_STEP, LIGHT = 1_000, 8_000, 15_000, 60_000
CPU_COMPILES_SOONER = 4  # it takes a few seconds there, so it pays off after this many times fewer calls


class Outcome(NamedTuple):
    """The result of one step of every environment. The fields are those of `Transitions`, without the action."""

    obs: Any
    reward: Tensor
    next_obs: Any
    terminated: Tensor
    done: Tensor
    valid: Tensor


class Work(NamedTuple):
    """A kernel, with the figures that decide its execution mode."""

    kernel: Kernel
    rate: float
    """How many times it is called for each step of all environments."""
    compile_threshold: float | None
    """The number of calls from which compiling it pays off. None if it always runs eagerly."""


class Learner(nn.Module, ABC):
    """Acts and learns. `act` and `store` run inside the collector's kernels, and `work` lists its own kernels."""

    learning_starts: int = 0
    """Until this step its actions are random, and it is not updated."""
    pretraining: int = 0
    """The number of updates that it needs before it first acts."""
    plans_actions: bool = False
    """Whether it acts by planning in a model, which is expensive."""
    acting_compile_threshold: int = LIGHT
    overlaps: bool = False
    """Whether a step's updates may run during its physics, before its transitions are stored."""
    unused_settings: tuple[str, ...] = ()
    """Keys that other learners read and this one does not. A run that sets one is warned."""
    ratio: str
    """A description, for the display, of how many updates it makes for each sample."""
    first_update: int
    """The step at which it is first updated."""

    @abstractmethod
    def act(self, obs: Any, randomly: bool = False) -> Tensor:
        """Return actions for `obs`, in the task's units."""

    @abstractmethod
    def store(self, outcome: Outcome) -> None:
        """Store the transitions that the last actions produced."""

    @abstractmethod
    def work(self) -> dict[str, Work]:
        """Return the learner's kernels, by name."""

    @abstractmethod
    def plan(self, iteration: int, updates: int) -> tuple[list[str], int]:
        """Name the kernels to run after a step, and count their updates. `updates` is the count so far."""

    def plans(self) -> list[list[str]]:
        """List the kernel sequences that `plan` returns at most steps, which are worth capturing as one graph."""
        return []

    @abstractmethod
    def agent_learners(self) -> list["AgentLearner"]:
        """Return the learner of each agent: this one itself, or a team's members."""

    def agents(self) -> list[Agent]:
        """Every agent that it trains."""
        return [learner.agent for learner in self.agent_learners()]

    @abstractmethod
    def policy(self) -> Acting:
        """Return the policy to evaluate. It shares the agents' weights."""

    def replay_tensors(self) -> list[Tensor]:
        """Return the replays' tensors, which checkpoints write to a separate file."""
        return [tensor for learner in self.agent_learners() for store in learner.stores() for tensor in store.bulk()]

    def clear(self) -> None:
        """Empty the replays."""
        for learner in self.agent_learners():
            for store in learner.stores():
                store.clear()

    @abstractmethod
    def end_episodes(self) -> None:
        """Mark every episode as ended, after the environments were reset from outside the loop."""

    @abstractmethod
    def take_means(self) -> dict[str, float]:
        """Return each metric's mean since the last call, and reset them. It reads the device."""

    @abstractmethod
    def check_finite(self) -> None:
        """Raise if a logged value or any of an agent's state is not finite. It reads the device."""


class AgentLearner(Learner):
    """One agent with its replay, its memory and the run's step count, on their device."""

    step: Tensor
    memory: Tensor
    action: Tensor
    history: Tensor
    """The earlier frames of each episode, for frame stacking."""

    def __init__(self, agent: Agent, replay: Replay, spaces: tuple[Space, Space], settings: Settings) -> None:
        super().__init__()
        self.agent, self.replay, self.spaces, self.reduced = agent, replay, spaces, settings.precision == "bfloat16"
        self.actions, self.meter, layout = actions_for(spaces[1]), Meter(agent.metrics), agent.layout
        self.register_buffer("step", torch.zeros((), dtype=torch.int64))
        self.register_buffer("memory", torch.zeros(layout.copies, layout.memory_size))
        self.register_buffer("action", torch.zeros(layout.copies, layout.action_size), persistent=False)
        self.inputs = agent.problem.inputs
        stacks = self.inputs.frame_stack > 1
        self.register_buffer("history", torch.zeros(layout.copies, self.inputs.history_size), persistent=stacks)
        cnn = agent.image_encoder()
        self.augment: Callable[[Tensor], Tensor] = (lambda obs: obs) if cnn is None else cnn.augment

    def stores(self) -> list[Replay | FrameStore]:
        """What holds its experience."""
        return [self.replay]

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Training mode, with gradients, at the run's precision."""
        with torch.enable_grad(), self.precision(), mode(self.agent, training=True):
            yield

    def precision(self) -> torch.autocast:
        """Return an autocast context, which is enabled if the run uses bfloat16."""
        return torch.autocast(self.step.device.type, torch.bfloat16, self.reduced, cache_enabled=False)

    def vector(self, obs: Any) -> Tensor:
        """Flatten observations, which may be in groups or have masks, and arrange them as the agent's input is."""
        obs, mask = without_mask(obs)
        return self.inputs.arrange(as_vector(obs, self.agent.problem.groups), mask)

    def look(self, obs: Any) -> Tensor:
        """Return the agent's input for the observations that it is about to act on, and remember their frames."""
        stacked, history = self.inputs.stack(self.vector(obs), self.history)
        if self.inputs.history_size:
            self.history.copy_(history)
        return self.agent.normaliser(stacked)

    def count_step(self, done: Tensor) -> None:
        """Advance the step count, and clear the memory of the episodes that ended."""
        for remembered in (self.memory, self.history):
            if remembered.shape[1]:
                remembered.masked_fill_(done[:, None], 0)
        self.step += self.agent.problem.stride

    def end_episodes(self) -> None:
        self.memory.zero_()
        self.history.zero_()

    def agent_learners(self) -> list["AgentLearner"]:
        return [self]

    def policy(self) -> Policy:
        return Policy(self.agent, *self.spaces)

    def take_means(self) -> dict[str, float]:
        return self.meter.take_means()

    def check_finite(self) -> None:
        self.meter.check_finite()
        state = self.agent.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in state.values()]).tolist()
        if not all(finite):
            name = list(state)[finite.index(False)]
            raise RunError(f"{name} became non-finite by step {int(self.step)}. Try a lower learning rate.")
