"""Learning from a replay: a few updates after every step."""

import contextlib
import functools
import math
from fractions import Fraction
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from noeira_cli.agents.base import OffPolicyAgent
from noeira_cli.envs.actions import ChoiceActions
from noeira_cli.kernels.runner import Kernel
from noeira_cli.replay.base import ExperienceStore, Replay, Transitions
from noeira_cli.replay.experience import Drawn, Experience
from noeira_cli.replay.windows import Windows
from noeira_cli.settings import Settings
from noeira_cli.training.learners.base import HEAVY, MEDIUM, AgentLearner, Outcome, Work

MAX_PLANS = 8


class OffPolicyLearner(AgentLearner):
    """The kernel `update` trains critics and actor. With a delayed actor, `critic update` runs in between."""

    agent: OffPolicyAgent
    replay: Replay
    overlaps = True

    def __init__(self, agent: OffPolicyAgent, own: Experience, spaces: tuple[Space, Space], settings: Settings) -> None:
        super().__init__(agent, own.replay, spaces, settings)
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
        self.own, self.frames, self.links = own, own.frames, own.links
        self.draws = {own: agent.batch_size // agent.layout.segment}
        """How many rows or windows each batch takes from each source."""

    def stores(self) -> list[ExperienceStore]:
        return self.own.stores()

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
        self.keep(self.own, outcome, self.action, self.memory, self.past)
        self.count_step(outcome.done)

    def keep(self, experience: Experience, outcome: Outcome, action: Tensor, memory: Tensor, past: Tensor) -> None:
        """Add one step of each of the experience's environments to it, and show it to the agent."""
        obs, next_obs = self.vectors(outcome, past)
        self.count_inputs(obs, outcome.valid)
        if self.agent.layout.groups:
            obs, next_obs = outcome.obs, outcome.next_obs
        experience.add(Transitions(obs, action, outcome.reward, next_obs, *outcome[3:]))
        self.agent.observe(outcome.reward, outcome.valid, memory)

    def update(self, actor_turn: bool = True) -> None:
        """Kernel: sample a batch, and update the agent on it."""
        drawn = [source.sample(count, self.agent.gamma, self.step) for source, count in self.draws.items()]
        batch = self._as_agents_batch(drawn)
        with self.learning():
            logged = self.agent.update(batch, self.step, actor_turn)
        self._prioritise(drawn, logged)
        self.metric_sums.count_update(logged, self.step)

    def _as_agents_batch(self, drawn: list[Drawn]) -> Any:
        batch = drawn[0].batch._make(map(_joined, *(one.batch for one in drawn)))
        starts = _joined(*(one.starts for one in drawn))
        batch = self._half_mirrored(batch, 1 if starts is None else starts.shape[1])
        obs, next_obs = self.augment(batch.obs), self.augment(batch.next_obs)
        batch = batch._replace(obs=self.agent.normaliser(obs), next_obs=self.agent.normaliser(next_obs))
        if starts is None:
            return batch
        return Windows._make([*(field.unflatten(0, starts.shape) for field in batch), starts])

    def _half_mirrored(self, batch: Any, together: int) -> Any:
        """Mirror every second draw, which is `together` rows. Rows lie on each field's last axis but one."""
        if (mirror := self.mirror) is None:
            return batch
        chosen = (torch.arange(len(batch.obs), device=self.step.device) // together % 2 == 1)[:, None]
        images = {"obs": mirror.inputs(batch.obs), "next_obs": mirror.inputs(batch.next_obs)}
        images["action"] = mirror.actions(batch.action)
        return batch._replace(**{name: torch.where(chosen, one, getattr(batch, name)) for name, one in images.items()})

    def _prioritise(self, drawn: list[Drawn], logged: dict[str, Tensor]) -> None:
        """Give each source the errors of its own draws. A window's is the mean size of its steps'."""
        error, counts, segment = logged.get("td_error"), list(self.draws.values()), self.agent.layout.segment
        errors: Any = [None] * len(counts)
        if isinstance(error, Tensor) and error.shape == (sum(counts) * segment,):
            errors = (error if segment == 1 else error.abs().view(-1, segment).mean(1)).split(counts)
        for source, (_, rows, whole, _), own in zip(self.draws, drawn, errors, strict=True):
            weighed = {} if own is None else {"td_error": own if whole is None else own * whole}
            source.replay.learn(rows, logged | weighed)

    def _host_work(self) -> dict[str, Kernel]:
        works = zip(("", " dataset"), (source.replay.host_work() for source in self.draws), strict=False)
        return {name + suffix: call for suffix, work in works for name, call in work.items()}

    def work(self) -> dict[str, Work]:
        """Return the update kernels. They split one compile threshold, so both are compiled or neither is."""
        compile_threshold, full = HEAVY if self.agent.uses_planner else MEDIUM, 1 / self.agent.actor_delay
        kernels = {"update": (self.update, full), "critic update": (functools.partial(self.update, False), 1 - full)}
        on_host = {name: Work(call, 1, None) for name, call in self._host_work().items()}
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
        return [*self._host_work(), *names] if names else []

    def usual_work(self) -> list[list[str]]:
        """Return a plan for each position in the actor-delay cycle at which a step can begin."""
        counts = sorted({math.floor(self.rate), self.most_updates} - {0})
        starts = range(0, self.agent.actor_delay, math.gcd(self.agent.actor_delay, *counts))
        return [self._work_for(updates, count) for updates in starts[:MAX_PLANS] for count in counts]

    def end_episodes(self) -> None:
        super().end_episodes()
        self.own.end_episodes()


def _joined(first: Any, *others: Any) -> Any:
    """One field of several samples. One that is not a tensor is the same in all."""
    return torch.cat([first, *others]) if others and isinstance(first, Tensor) else first
