"""The interface between the training loop and the agents: `Learner`, and its base for a single agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.agents.base import Agent, mode
from noeira_cli.envs.actions import actions_for
from noeira_cli.errors import RunError, UsageError
from noeira_cli.evaluation.policies import Acting, Policy
from noeira_cli.kernels.runner import Kernel
from noeira_cli.replay.base import ExperienceStore
from noeira_cli.settings import Settings
from noeira_cli.spaces.batches import as_vector, without_mask
from noeira_cli.spaces.mirror import Mirror
from noeira_cli.system.sums import NamedSums

MOST_UNLISTED = 64
_FOR_THE_REPLAY = "td_error"
_TAKEN = ("step", "time", "updates", "steps_per_second", "mean_reward", "episode_return", "episode_length")


class AgentMetrics(NamedSums):
    """The means of what an agent's updates return. It notes when a listed one is first not finite."""

    first_bad_step: Tensor

    def __init__(self, listed: Sequence[str]) -> None:
        super().__init__(listed, MOST_UNLISTED)
        self.listed = listed
        self.register_buffer("first_bad_step", torch.full((len(listed),), -1), persistent=False)

    def count_update(self, logged: dict[str, Tensor], step: Tensor) -> None:
        """Add the values in `logged`. One that is not listed counts as its mean, and only if that is finite."""
        for name, value in logged.items():
            if name not in (*self.listed, _FOR_THE_REPLAY):
                mean = value.detach().double().mean() if isinstance(value, Tensor) else self.sums.new_full((), value)
                self.add(self._place(name), mean.view(1, 1), mean.isfinite().view(1, 1))
        if self.listed:
            no, yes = step.new_zeros((), dtype=torch.bool), step.new_ones((), dtype=torch.bool)
            values = torch.stack([logged.get(name, no).detach().float() for name in self.listed])
            self.add(0, values[:, None], torch.stack([yes if name in logged else no for name in self.listed])[:, None])
            fresh = ~values.isfinite() & (self.first_bad_step < 0)
            self.first_bad_step.copy_(torch.where(fresh, step, self.first_bad_step))

    def _place(self, name: str) -> int:
        if name not in self.names:
            if name in _TAKEN or name.startswith("eval_"):
                raise UsageError(
                    f"The agent returns a metric named {name}, which a run's rows already have. Rename it."
                )
            if len(self.names) == self.sums.shape[1]:
                raise UsageError(f"The agent returns over {MOST_UNLISTED} metrics. List the rest in its `metrics`.")
            self.names.append(name)
        return self.names.index(name)

    def check_finite(self) -> None:
        """Raise if a value was not finite. It reads the device."""
        steps = self.first_bad_step.tolist()
        first = min((step for step in steps if step >= 0), default=None)
        if first is not None:
            names = ", ".join(name for name, step in zip(self.listed, steps, strict=True) if step == first)
            raise RunError(f"{names} became non-finite at step {first}. Try a lower learning rate or smaller rewards.")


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
    collects: bool = True
    """Whether it acts in the environments at all."""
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
    def due_work(self, iteration: int, updates: int) -> tuple[list[str], int]:
        """Name the kernels to run after a step, and count their updates. `updates` is the count so far."""

    def usual_work(self) -> list[list[str]]:
        """List the kernel sequences that `due_work` returns at most steps, which are worth capturing as one graph."""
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
        return [
            tensor
            for learner in self.agent_learners()
            for store in learner.stores()
            for tensor in store.saved_tensors()
        ]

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
    past: Tensor
    """Its earlier steps' other columns, for `env.history`."""

    def __init__(self, agent: Agent, replay: ExperienceStore, spaces: tuple[Space, Space], settings: Settings) -> None:
        super().__init__()
        self.agent, self.replay, self.spaces, self.reduced = agent, replay, spaces, settings.precision == "bfloat16"
        self.actions, self.metric_sums, layout = actions_for(spaces[1]), AgentMetrics(agent.metrics), agent.layout
        self.register_buffer("step", torch.zeros((), dtype=torch.int64))
        self.register_buffer("memory", torch.zeros(layout.copies, layout.memory_size))
        self.register_buffer("action", torch.zeros(layout.copies, layout.action_size), persistent=False)
        self.inputs = agent.problem.observations
        stacks = self.inputs.frame_stack > 1
        self.register_buffer("history", torch.zeros(layout.copies, self.inputs.stack_size), persistent=stacks)
        self.register_buffer("past", torch.zeros(layout.copies, self.inputs.past_size), self.inputs.past_size > 0)
        self.mirror: Mirror | None = None
        """If the task is symmetric: what mirrors half of each batch."""
        self.augment: Callable[[Tensor], Tensor] = next(
            (cnn.augment for cnn in agent.image_encoders()), lambda obs: obs
        )

    def stores(self) -> list[ExperienceStore]:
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
        return self.inputs.arrange(as_vector(obs, self.agent.problem.observations.groups), mask)

    def look(self, obs: Any) -> Tensor:
        """Return the agent's input for the observations that it is about to act on, and remember their frames."""
        stacked, history = self.inputs.stack(self.inputs.recall(self.vector(obs), self.past)[0], self.history)
        if self.inputs.stack_size:
            self.history.copy_(history)
        return self.agent.normaliser(stacked)

    def vectors(self, outcome: Outcome, past: Tensor) -> tuple[Tensor, Tensor]:
        """A step's observation and the next, arranged and with their history. It moves `past` on by that step."""
        obs, following = self.inputs.recall(self.vector(outcome.obs), past)
        next_obs, _ = self.inputs.recall(self.vector(outcome.next_obs), following)
        if self.inputs.past_size:
            past.copy_(following.masked_fill(outcome.done[:, None], 0))
        return obs, next_obs

    def count_inputs(self, vector: Tensor, counted: Tensor) -> None:
        """Show the normaliser these rows, and any mirror images that it will be given."""
        if self.mirror is not None:
            vector, counted = torch.cat([vector, self.mirror.inputs(vector)]), torch.cat([counted, counted])
        self.agent.normaliser.observe(vector, counted)

    def count_step(self, done: Tensor) -> None:
        """Advance the step count, and clear the memory of the episodes that ended."""
        for remembered in (self.memory, self.history):
            if remembered.shape[1]:
                remembered.masked_fill_(done[:, None], 0)
        self.step += self.agent.problem.stride

    def end_episodes(self) -> None:
        self.memory.zero_()
        self.history.zero_()
        self.past.zero_()

    def agent_learners(self) -> list["AgentLearner"]:
        return [self]

    def policy(self) -> Policy:
        return Policy(self.agent, *self.spaces)

    def take_means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.metric_sums.take().items() if count}

    def check_finite(self) -> None:
        self.metric_sums.check_finite()
        state = self.agent.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in state.values()]).tolist()
        if not all(finite):
            name = list(state)[finite.index(False)]
            raise RunError(f"{name} became non-finite by step {int(self.step)}. Try a lower learning rate.")
