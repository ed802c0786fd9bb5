"""Learning from rollouts: several epochs of minibatch updates each time the rollout buffer is full."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from noeira_cli.agents.base import OnPolicyAgent
from noeira_cli.networks.optim import gradients, trainable
from noeira_cli.replay.rollout import Chunk, Minibatches, Record, Rollout
from noeira_cli.settings import Settings
from noeira_cli.spaces.batches import where
from noeira_cli.training.learners.base import HEAVY, LIGHT, MEDIUM, AgentLearner, Outcome, Work

HEAVY_CHUNK = 4_096


class OnPolicyLearner(AgentLearner):
    """Runs each minibatch as the kernel `update`, or if it is split as `draw`, `accumulate` per chunk, and `descend`.

    A frozen learner still fills its rollouts, so that a resumed run can unfreeze it at any step.
    """

    agent: OnPolicyAgent
    replay: Rollout
    seen: Tensor
    log_prob: Tensor
    value: Tensor
    next_memory: Tensor
    discounted: Tensor
    unused_settings = ("replay.capacity", "trainer.learning_starts", "trainer.updates_per_step", "trainer.update_ratio")

    def __init__(
        self,
        agent: OnPolicyAgent,
        rollout: Rollout,
        spaces: tuple[Space, Space],
        settings: Settings,
        frozen: bool = False,
    ) -> None:
        super().__init__(agent, rollout, spaces, settings)
        layout, sampling, self.frozen = agent.layout, agent.sampling, frozen
        self.minibatches = Minibatches(rollout, sampling)
        self.register_buffer("discounted", torch.zeros(layout.copies, 1))
        sizes = {"seen": (layout.observation_size,), "log_prob": (), "value": (), "next_memory": (layout.memory_size,)}
        for name, size in sizes.items():
            self.register_buffer(name, torch.zeros(layout.copies, *size), persistent=False)
        self.split = sampling.chunks > 1 or layout.offload
        for index, parameter in enumerate(trainable(agent.policy) if self.split else ()):
            self.register_buffer(f"gradient_{index}", torch.zeros_like(parameter), persistent=False)

        chunk = ["fetch", "accumulate"] if layout.offload else ["accumulate"]
        minibatch = ["draw", *chunk * sampling.chunks, "descend"] if self.split else ["update"]
        self._updates = sampling.epochs * self.minibatches.count // sampling.pieces
        epochs = [update * sampling.pieces // self.minibatches.count for update in range(-1, self._updates)]
        self._sequence = ["advantage"]
        for before, now in pairwise(epochs):
            self._sequence += ["shuffle", *minibatch] if now > before and not sampling.prio_alpha else minibatch
        self.first_update = layout.span * agent.problem.stride
        rows = sampling.pieces * sampling.piece
        self.ratio = f"{self._updates} updates of {rows:,} for each batch of {layout.copies * layout.span:,}"
        if frozen:
            self._sequence, self._updates, self.ratio = [], 0, "frozen"

    def act(self, obs: Any, randomly: bool = False) -> Tensor:
        self.seen.copy_(self.look(obs))
        with self.precision():  # as in training, or rounding alone would move the ratios from 1
            results = self.agent.act(self.seen, self.memory)
        for buffer, result in zip((self.action, self.log_prob, self.value, self.next_memory), results, strict=True):
            buffer.copy_(result)
        return self.actions(self.action)

    def store(self, outcome: Outcome) -> None:
        agent, counted = self.agent, None if self.frozen else outcome.valid
        obs, next_obs = self.vectors(outcome, self.past)
        if counted is not None:
            self.count_inputs(obs, counted)
        reward = agent.scale_reward(outcome.reward[:, None], self.discounted, outcome.done, counted)
        next_obs, _ = self.inputs.stack(next_obs, self.history)
        next_value = agent.value(agent.normaliser(next_obs), self.next_memory)
        next_value = next_value.masked_fill(outcome.terminated, 0)
        record = Record(self.action, self.log_prob, self.value, reward, next_value, outcome.done, outcome.valid)
        self.replay.add(self._column()[None], self.seen, self.memory, record)
        if agent.layout.memory_size:
            self.memory.copy_(self.next_memory)
        self.count_step(outcome.done)

    def _column(self, back: int = 0) -> Tensor:
        """Return the rollout column of the current step, or of the step `back` steps earlier."""
        return (self.step // self.agent.problem.stride - back) % self.agent.layout.span

    def begin(self) -> None:
        """Kernel: compute a full rollout's advantages."""
        batches, record = self.minibatches, self.replay.fields(self.replay.records)
        batches.begin()
        batches.advantage.copy_(self.agent.advantages(record, batches.value, batches.ratio))
        explained = self.agent.explained_variance(batches.advantage, batches.value, record.valid)
        self.metric_sums.count_update({"explained_variance": explained}, self.step)

    def update(self) -> None:
        """Kernel: draw a minibatch and take one optimiser step on it, without splitting it into chunks."""
        self.draw()
        grads, logged = self._differentiate()
        self.metric_sums.count_update(logged | self.agent.descend(grads, self.step), self.step)

    def draw(self) -> None:
        """Kernel: draw the next minibatch, compute its targets, and zero the accumulated gradients."""
        agent, batches, record = self.agent, self.minibatches, self.replay.fields(self.replay.records)
        if agent.sampling.refreshed:
            batches.advantage.copy_(agent.advantages(record, batches.value, batches.ratio))
        value, advantage, valid = map(batches.in_pieces, (batches.value, batches.advantage, record.valid))
        by_priority = agent.sampling.prio_alpha > 0
        drawn, weight = agent.draw_by_priority(advantage, self.step) if by_priority else (batches.next_shuffled(), 1.0)
        batches.select(drawn, agent.minibatch_targets(value[drawn], advantage[drawn], valid[drawn], weight))
        for total in self._gradient_sums():
            total.zero_()

    def accumulate(self) -> None:
        """Kernel: add the next chunk's gradients to the accumulated ones."""
        grads, logged = self._differentiate()
        torch._foreach_add_(self._gradient_sums(), list(grads))
        self.metric_sums.count_update(
            {name: part * self.agent.sampling.chunks for name, part in logged.items()}, self.step
        )

    def descend(self) -> None:
        """Kernel: take one optimiser step with the accumulated gradients."""
        self.metric_sums.count_update(self.agent.descend(self._gradient_sums(), self.step), self.step)

    def _differentiate(self) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        chunk = self._half_mirrored(self.minibatches.chunk())
        chunk = chunk._replace(obs=self.augment(chunk.obs.flatten(0, 1)).view_as(chunk.obs))
        with torch.enable_grad(), self.precision():  # and in evaluation mode, as when it acted
            loss, logged, ratio, value = self.agent.loss(chunk, self.step)
            grads = gradients(loss, trainable(self.agent.policy))
        self.minibatches.finish_chunk(ratio, value)
        return grads, logged

    def _half_mirrored(self, chunk: Chunk) -> Chunk:
        """A mirror image keeps its original's probability and advantage, as in Mittal et al. (2024)."""
        if self.mirror is None:
            return chunk
        normaliser, chosen = self.agent.normaliser, torch.arange(len(chunk.obs), device=self.step.device) % 2 == 1
        obs, action = normaliser(self.mirror.inputs(normaliser.undo(chunk.obs))), self.mirror.actions(chunk.action)
        return chunk._replace(obs=where(chosen, obs, chunk.obs), action=where(chosen, action, chunk.action))

    def _gradient_sums(self) -> list[Tensor]:
        return [tensor for name, tensor in self.named_buffers(recurse=False) if name.startswith("gradient_")]

    def work(self) -> dict[str, Work]:
        rows = sum(self.agent.workloads().values())
        weight = HEAVY if rows >= HEAVY_CHUNK else MEDIUM
        kernels = {
            "advantage": (self.begin, LIGHT),
            "shuffle": (self.minibatches.shuffle, None),
            "update": (self.update, weight),
            "draw": (self.draw, LIGHT),
            "fetch": (self.minibatches.fetch, None),
            "accumulate": (self.accumulate, weight),
            "descend": (self.descend, LIGHT),
        }
        work = {
            name: Work(kernel, self._sequence.count(name) / self.agent.layout.span, compile_threshold)
            for name, (kernel, compile_threshold) in kernels.items()
            if name in self._sequence
        }
        if self.agent.layout.offload:
            work["offload"] = Work(lambda: self.replay.unload(int(self._column(back=1))), 1, None)
        return work

    def due_work(self, iteration: int, updates: int) -> tuple[list[str], int]:
        always = ["offload"] if self.agent.layout.offload else []
        return (always, 0) if (iteration + 1) % self.agent.layout.span else (always + self._sequence, self._updates)

    def end_episodes(self) -> None:
        super().end_episodes()
        self.discounted.zero_()
        self.replay.fields(self.replay.records).done[:, int(self._column(back=1))] = 1
