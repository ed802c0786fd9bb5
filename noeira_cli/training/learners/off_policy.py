"""Learning from a replay: a few updates after every step."""

import contextlib
import functools
import math
from typing import Any

from gymnasium import Space
from torch import Tensor

from noeira_cli.agents.base import OffPolicyAgent
from noeira_cli.replay.base import Transitions
from noeira_cli.replay.sequence import SequenceReplay
from noeira_cli.replay.uniform import UniformReplay
from noeira_cli.training.learners.base import HEAVY, MEDIUM, AgentLearner, Outcome, Work
from noeira_cli.training.settings import Settings

MAX_PLANS = 8
ReplayBuffer = UniformReplay | SequenceReplay


class OffPolicyLearner(AgentLearner):
    """The kernel `update` trains critics and actor. With a delayed actor, `critic update` runs in between."""

    agent: OffPolicyAgent
    replay: ReplayBuffer
    overlaps = True

    def __init__(
        self, agent: OffPolicyAgent, replay: ReplayBuffer, spaces: tuple[Space, Space], settings: Settings
    ) -> None:
        super().__init__(agent, replay, spaces, settings)
        self.updates_per_step = settings.updates_per_step or agent.problem.num_envs
        self.first_update = self.learning_starts = settings.learning_starts
        per_transition = self.updates_per_step / agent.problem.stride
        self.ratio = f"{self.updates_per_step} updates a step ({per_transition:.3g} a transition)"
        self.plans_actions = agent.plans
        if agent.plans:
            self.pretraining, self.acting_compile_threshold = settings.learning_starts, HEAVY

    def act(self, obs: Any, randomly: bool = False) -> Tensor:
        if randomly:
            self.action.copy_(self.actions.random(len(self.action)))
        else:
            # Only planning is costly enough for mixed precision. Any other agent acts in one small forward pass.
            with self.precision() if self.plans_actions else contextlib.nullcontext():
                self.action.copy_(self.agent.act(self.agent.normaliser(self.vector(obs)), self.step, self.memory))
        return self.actions(self.action)

    def store(self, outcome: Outcome) -> None:
        self.replay.add(Transitions(outcome.obs, self.action, *outcome[1:]))
        self.agent.normaliser.observe(self.vector(outcome.obs), outcome.valid)
        self.agent.observe(outcome.reward, outcome.valid, self.memory)
        self.count_step(outcome.done)

    def update(self, actor_turn: bool = True) -> None:
        """Kernel: sample a batch from the replay, and update the agent on it."""
        agent = self.agent
        batch, index = self.replay.sample(agent.batch_size, agent.gamma, self.step)
        obs, next_obs = (agent.normaliser(self.vector(part)) for part in (batch.obs, batch.next_obs))
        batch = batch._replace(obs=obs, next_obs=next_obs)
        with self.learning():
            logged = agent.update(batch, self.step, actor_turn)
        self.replay.learn(index, logged)
        self.meter.add(logged, self.step)

    def work(self) -> dict[str, Work]:
        """Return the update kernels. They split one compile threshold, so both are compiled or neither is."""
        compile_threshold, full = HEAVY if self.agent.plans else MEDIUM, 1 / self.agent.actor_delay
        kernels = {"update": (self.update, full), "critic update": (functools.partial(self.update, False), 1 - full)}
        return {
            name: Work(kernel, share * self.updates_per_step, share * compile_threshold)  # type: ignore[arg-type]
            for name, (kernel, share) in kernels.items()
            if share
        }

    def plan(self, iteration: int, updates: int) -> tuple[list[str], int]:
        numbers = range(updates + 1, updates + 1 + self.updates_per_step)
        return ["critic update" if number % self.agent.actor_delay else "update" for number in numbers], len(numbers)

    def plans(self) -> list[list[str]]:
        """Return a plan for each position in the actor-delay cycle at which a step can begin."""
        starts = range(0, self.agent.actor_delay, math.gcd(self.agent.actor_delay, self.updates_per_step))
        return [self.plan(0, updates)[0] for updates in starts[:MAX_PLANS]]

    def end_episodes(self) -> None:
        self.memory.zero_()
        self.replay.end_episodes()
