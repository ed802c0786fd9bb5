"""Deep Q-learning (Mnih et al., 2015), optionally double (van Hasselt et al., 2016) and dueling (Wang et al., 2016)."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from noeira_cli.agents.base import OffPolicyAgent, Problem
from noeira_cli.agents.recurrent import FIXED, BurnIn, EncodedPolicy, Horizon, RecurrentEncoder
from noeira_cli.errors import UsageError
from noeira_cli.networks.factory import BinWriter, Networks, Step
from noeira_cli.networks.heads import without_illegal
from noeira_cli.networks.optim import Adam, frozen_copy, trainable
from noeira_cli.settings import Count, Fraction, LearningRate, Positive, Probability
from noeira_cli.settings.schedule import Exploration, Schedule

MAX_ACTIONS = 10_000


class Dueling(nn.Module):
    """Reads a network's outputs as the state's value, then each action's advantage."""

    def forward(self, outputs: Tensor) -> Tensor:
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        return [{"op": "slice", "start": 1, "stop": None}]  # the state's value does not change which action is best


class Argmax(nn.Module):
    """The greedy policy over the Q network `values`, which has one output for each combination of choices.

    If it is `masked`, its input starts with an action mask.
    """

    sizes: Tensor
    strides: Tensor
    mask_columns: Tensor
    """For each combination, the column of each of its choices in a mask."""
    fallback: Tensor
    """A dimension with no legal choice takes its first, which this ranks between legal and illegal."""

    def __init__(self, values: nn.Module, choices: tuple[int, ...], masked: bool = False) -> None:
        super().__init__()
        self.values, self.masked = values, masked
        strides = [math.prod(choices[index + 1 :]) for index in range(len(choices))]
        self.register_buffer("sizes", torch.tensor(choices), persistent=False)
        self.register_buffer("strides", torch.tensor(strides), persistent=False)
        if masked:
            edges = [0, *itertools.accumulate(choices)]
            columns = itertools.product(*itertools.starmap(range, itertools.pairwise(edges)))
            self.register_buffer("mask_columns", torch.tensor(list(columns)), persistent=False)
            firsts = torch.tensor(edges[:-1])
            self.register_buffer("fallback", 0.5 * (self.mask_columns == firsts), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        return self.choices(self.best(self.values(obs), obs))

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        return [*writer.steps_of(self.values, name), {"op": "best_combination", "choices": self.sizes.tolist()}]

    def best(self, scores: Tensor, obs: Tensor) -> Tensor:
        """Return the legal combination with the highest score, [B, 1]."""
        if self.masked:
            legal = obs[:, self.mask_columns].float().maximum(self.fallback).sum(2)
            scores = without_illegal(scores, legal == legal.amax(1, keepdim=True))
        return scores.argmax(dim=-1, keepdim=True)

    def choices(self, combination: Tensor) -> Tensor:
        """Convert flat action indices, [B, 1], to a choice in each dimension, [B, dimensions]."""
        return combination // self.strides % self.sizes

    def combination(self, choices: Tensor) -> Tensor:
        """Convert a choice in each dimension, [B, dimensions], to flat action indices, [B, 1]."""
        return (choices.long() * self.strides).sum(1, keepdim=True)


class DQN(OffPolicyAgent):
    """ε-greedy exploration, a Huber loss, and a target network that is copied at intervals."""

    actions = ("discrete",)
    masks_actions = reads_images = True
    fixed = ("dueling", *FIXED)
    metrics = ("critic_loss", "mean_q", "epsilon")

    def __init__(
        self,
        problem: Problem,
        networks: Networks,
        critic_lr: LearningRate = 1e-3,
        gamma: Fraction = 0.99,
        batch_size: Count = 64,
        epsilon: Probability = 0.05,
        target_every: Count = 128,
        max_grad_norm: Positive = 10.0,
        double: bool = False,
        dueling: bool = False,
        use_rnn: bool = False,
        rnn_size: Count = 64,
        bptt_horizon: Horizon = 16,
        burn_in: BurnIn = 8,
    ) -> None:
        super().__init__(problem, networks)
        self.count = math.prod(problem.choices)
        if self.count > MAX_ACTIONS:
            raise UsageError(
                f"DQN scores every action, and this task has {self.count:,}. It takes at most {MAX_ACTIONS:,}: "
                "give the task fewer choices, or use agent=ppo."
            )
        self.gamma, self.batch_size, self.double_q = gamma, batch_size, double
        self.target_every, self.max_grad_norm = target_every, max_grad_norm
        self.lr, self.epsilon = Schedule(critic_lr), Exploration(epsilon, "epsilon")
        cnn, inputs = networks.cnn, problem.observation_size
        self.recurrence = RecurrentEncoder(problem, cnn, rnn_size, bptt_horizon, burn_in) if use_rnn else None
        if self.recurrence is not None:
            self.layout, cnn, inputs = self.recurrence.layout(self.layout, batch_size), None, self.recurrence.outputs
        values = networks.critic(inputs if cnn is None else cnn.outputs(inputs), self.count + dueling)
        values = values if cnn is None else nn.Sequential(cnn, values)
        values = nn.Sequential(values, Dueling()) if dueling else values
        self.policy = Argmax(values, problem.choices, masked=problem.observations.mask_size > 0)
        self.target = frozen_copy(self.policy.values)
        self.adam = Adam(trainable(self.greedy()))

    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        obs = obs if self.recurrence is None else self.recurrence.advance(obs, memory)
        explore = torch.rand(len(obs), 1, device=obs.device) < self.epsilon(step)
        if self.policy.masked:
            random = self.policy.best(torch.rand(len(obs), self.count, device=obs.device), obs)
        else:
            random = torch.randint(self.count, explore.shape, device=obs.device)
        return torch.where(explore, self.policy.choices(random), self.policy(obs))

    def greedy(self) -> nn.Module:
        return self.policy if self.recurrence is None else EncodedPolicy(self.recurrence, self.policy)

    def update(self, batch: Any, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        if self.recurrence is not None:
            batch = self.recurrence.encode(batch)
        with torch.no_grad():
            refresh = self.adam.count % self.target_every == 0
            for old, new in zip(self.target.parameters(), self.policy.parameters(), strict=True):
                old.copy_(torch.where(refresh, new, old))
            next_q = self.target(batch.next_obs)
            chooser = self.policy.values(batch.next_obs) if self.double_q else next_q
            target = batch.reward + batch.discount * next_q.gather(1, self.policy.best(chooser, batch.next_obs))[:, 0]
        q = self.policy.values(batch.obs).gather(1, self.policy.combination(batch.action))[:, 0].float()
        loss = (batch.weight * smooth_l1_loss(q, target, reduction="none")).mean()
        self.adam.minimise(loss, self.greedy(), self.lr(step), self.max_grad_norm)
        return {"critic_loss": loss, "mean_q": q.mean(), "epsilon": self.epsilon(step), "td_error": q - target}
