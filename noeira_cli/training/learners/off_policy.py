"""Learning from a replay: a few updates after every step."""

import contextlib
import functools
import math
from fractions import Fraction
from typing import Any

from gymnasium import Space
from torch import Tensor

from noeira_cli.agents.base import OffPolicyAgent
from noeira_cli.envs.actions import ChoiceActions
from noeira_cli.replay.base import ExperienceStore, Replay, Transitions
from noeira_cli.replay.frames import FrameStore
from noeira_cli.settings import Settings
from noeira_cli.spaces.batches import as_vector
from noeira_cli.training.learners.base import HEAVY, MEDIUM, AgentLearner, Outcome, Work

MAX_PLANS = 8


class OffPolicyLearner(AgentLearner):
    """The kernel `update` trains critics and actor. With a delayed actor, `critic update` runs in between."""

    agent: OffPolicyAgent
    replay: Replay
    overlaps = True

    def __init__(self, agent: OffPolicyAgent, replay: Replay, spaces: tuple[Space, Space], settings: Settings) -> None:
        super().__init__(agent, replay, spaces, settings)
        self.rate = Fraction(settings.updates_per_step or agent.problem.num_envs)
        """The mean number of updates after a step. If it is not whole, steps get the whole numbers on either side."""
        if settings.update_ratio is not None:
            self.rate = Fraction(str(settings.update_ratio)) * agent.problem.stride
        self.most_updates = math.ceil(self.rate)
        self.first_update = self.learning_starts = settings.learning_starts
        per_transition = float(self.rate) / agent.problem.stride
        self.ratio = f"{float(self.rate):g} updates a step ({per_transition:.3g} a transition)"
        self.plans_actions = agent.uses_planner
        if agent.uses_planner:
            self.pretraining, self.acting_compile_threshold = settings.learning_starts, HEAVY
        self.frames: FrameStore | None = None
        if self.inputs.images:
            with next(replay.buffers()).device:
                self.frames = FrameStore(self.inputs, agent.layout.copies, replay.capacity, replay.span)

    def stores(self) -> list[ExperienceStore]:
        return [self.replay] if self.frames is None else [self.replay, self.frames]

    def act(self, obs: Any, randomly: bool = False) -> Tensor:
        seen = self.look(obs)
        if not randomly:
            # Only planning is costly enough for mixed precision. Any other agent acts in one small forward pass.
            with self.precision() if self.plans_actions else contextlib.nullcontext():
                self.action.copy_(self.agent.act(seen, self.step, self.memory))
        elif isinstance(self.actions, ChoiceActions) and self.inputs.mask_size:
            self.action.copy_(self.actions.random_legal(seen[:, : self.inputs.mask_size]))
        else:
            self.action.copy_(self.actions.random(len(self.action)))
        return self.actions(self.action)

    def store(self, outcome: Outcome) -> None:
        obs, next_obs = outcome.obs, outcome.next_obs
        self.agent.normaliser.observe(vector := self.vector(obs), outcome.valid)
        if not self.agent.layout.groups:
            obs, next_obs = vector, self.vector(next_obs)
        if self.frames is not None:
            final = outcome.terminated & (not self.replay.changes_endings)
            obs, next_obs = self.frames.add(obs, next_obs, final, outcome.done)
        self.replay.add(Transitions(obs, self.action, outcome.reward, next_obs, *outcome[3:]))
        self.agent.observe(outcome.reward, outcome.valid, self.memory)
        self.count_step(outcome.done)

    def update(self, actor_turn: bool = True) -> None:
        """Kernel: sample a batch from the replay, and update the agent on it."""
        agent, whole = self.agent, None
        batch: Any
        batch, index = self.replay.sample(agent.batch_size, agent.gamma, self.step)
        obs, next_obs = (as_vector(part, agent.problem.observations.groups) for part in (batch.obs, batch.next_obs))
        if self.frames is not None:
            (obs, whole), (next_obs, _) = self.frames.expand(obs), self.frames.expand(next_obs)
            obs, next_obs = self.augment(obs), self.augment(next_obs)
            batch = batch._replace(weight=batch.weight * whole.float())  # a row that has lost a frame teaches nothing
        batch = batch._replace(obs=agent.normaliser(obs), next_obs=agent.normaliser(next_obs))
        with self.learning():
            logged = agent.update(batch, self.step, actor_turn)
        weighed = {"td_error": logged["td_error"] * whole} if whole is not None and "td_error" in logged else {}
        self.replay.learn(index, logged | weighed)
        self.metric_sums.count_update(logged, self.step)

    def work(self) -> dict[str, Work]:
        """Return the update kernels. They split one compile threshold, so both are compiled or neither is."""
        compile_threshold, full = HEAVY if self.agent.uses_planner else MEDIUM, 1 / self.agent.actor_delay
        kernels = {"update": (self.update, full), "critic update": (functools.partial(self.update, False), 1 - full)}
        on_host = {name: Work(call, 1, None) for name, call in self.replay.host_work().items()}
        return on_host | {
            name: Work(kernel, share * float(self.rate), share * compile_threshold)  # type: ignore[arg-type]
            for name, (kernel, share) in kernels.items()
            if share
        }

    def due_work(self, iteration: int, updates: int) -> tuple[list[str], int]:
        count = self.most_updates
        if self.rate.denominator > 1:
            count = math.ceil((iteration + 1) * self.rate) - math.ceil(iteration * self.rate)
        return self._work_for(updates, count), count

    def _work_for(self, updates: int, count: int) -> list[str]:
        numbers = range(updates + 1, updates + 1 + count)
        names = ["critic update" if number % self.agent.actor_delay else "update" for number in numbers]
        return [*self.replay.host_work(), *names] if names else []

    def usual_work(self) -> list[list[str]]:
        """Return a plan for each position in the actor-delay cycle at which a step can begin."""
        counts = sorted({math.floor(self.rate), self.most_updates} - {0})
        starts = range(0, self.agent.actor_delay, math.gcd(self.agent.actor_delay, *counts))
        return [self._work_for(updates, count) for updates in starts[:MAX_PLANS] for count in counts]

    def end_episodes(self) -> None:
        super().end_episodes()
        self.replay.end_episodes()
        if self.frames is not None:
            self.frames.end_episodes()
