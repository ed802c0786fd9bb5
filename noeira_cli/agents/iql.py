"""Implicit Q-learning (Kostrikov et al., 2022). It never asks its critics about an action that the data lacks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import OffPolicyAgent, Problem, q_values, regression
from noeira_cli.networks.factory import Networks
from noeira_cli.networks.heads import LOG_STD_MAX, LOG_STD_MIN, Gaussian
from noeira_cli.networks.mlp import ensemble
from noeira_cli.networks.optim import Adam, frozen_copy, polyak, trainable
from noeira_cli.replay.uniform import Batch
from noeira_cli.settings import COSINE, Count, Fraction, LearningRate, Members, NonNegative, Positive, Rate
from noeira_cli.settings.schedule import Schedule


class IQL(OffPolicyAgent):
    """Each update fits the value to an expectile of the critics, clones actions by advantage, and fits the critics."""

    needs_dataset = "to start"
    privileged_critic = True
    fixed = ("critics", "scale_rewards")
    metrics = ("critic_loss", "value_loss", "policy_loss", "mean_q")
    reward_scale: Tensor

    def __init__(
        self,
        problem: Problem,
        networks: Networks,
        actor_lr: LearningRate = 3e-4,
        anneal_lr: bool = True,
        critic_lr: LearningRate = 3e-4,
        gamma: Fraction = 0.99,
        tau: Rate = 0.005,
        batch_size: Count = 256,
        expectile: Fraction = 0.7,
        beta: NonNegative = 3.0,
        max_weight: Positive = 100.0,
        critics: Members = 2,
        scale_rewards: bool = True,
    ) -> None:
        super().__init__(problem, networks)
        self.anneal_lr = False
        if anneal_lr and not isinstance(actor_lr, Sequence):  # it stays level until there is a dataset
            self.anneal_lr, actor_lr = True, [COSINE, (0, actor_lr), (problem.total_steps, actor_lr)]
        self.actor_lr, self.critic_lr = Schedule(actor_lr), Schedule(critic_lr)
        self.gamma, self.tau, self.batch_size = gamma, tau, batch_size
        self.expectile, self.beta, self.max_weight, self.scale_rewards = expectile, beta, max_weight, scale_rewards
        self.register_buffer("reward_scale", torch.ones(()))

        observations, actions = problem.observation_size, problem.action_size
        self.actor = nn.Sequential(problem.actor_network(networks.actor, actions), nn.Tanh())
        self.spread, self.value = Gaussian(actions), networks.critic(observations, 1)
        self.critics = ensemble([networks.critic(observations + actions, 1) for _ in range(critics)])
        self.targets = frozen_copy(self.critics)
        self.actor_adam, self.value_adam = Adam(trainable(self._policy())), Adam(trainable(self.value))
        self.critic_adam = Adam(trainable(self.critics))

    def _policy(self) -> nn.Module:
        return nn.ModuleList([self.actor, self.spread])

    def see_dataset(self, returns: Tensor, longest_episode: int) -> None:
        """As the paper does for locomotion, anneal the actor, and put the best and worst episodes 1 a step apart."""
        if self.anneal_lr:
            self.actor_lr.values[-1] = 0
        if self.scale_rewards and (spread := float(returns.max() - returns.min())):
            self.reward_scale.fill_(longest_episode / spread)

    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        return self.spread.sample(self.actor(obs)).clamp(-1, 1)

    def greedy(self) -> nn.Module:
        return self.actor

    def update(self, batch: Batch, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        with torch.no_grad():
            q = q_values(self.targets, batch.obs, batch.action).amin(0)
        gap = q - self.value(batch.obs)[:, 0]
        value_loss = (batch.weight * torch.where(gap > 0, self.expectile, 1 - self.expectile) * gap.square()).mean()
        self.value_adam.minimise(value_loss, self.value, self.critic_lr(step))

        with torch.no_grad():
            value, next_value = self.value(torch.cat([batch.obs, batch.next_obs]))[:, 0].chunk(2)
            weight = batch.weight * (self.beta * (q - value)).exp().clamp(max=self.max_weight)
        policy_loss = -(weight * self.spread.score(self.actor(batch.obs), batch.action)[0]).mean()
        self.actor_adam.minimise(policy_loss, self._policy(), self.actor_lr(step))
        with torch.no_grad():
            self.spread.log_std.clamp_(LOG_STD_MIN, LOG_STD_MAX)

        scale = self.reward_scale if self.scale_rewards else torch.ones_like(self.reward_scale)
        target = scale * batch.reward + batch.discount * next_value
        loss, logged = regression(q_values(self.critics, batch.obs, batch.action), target, batch.weight)
        self.critic_adam.minimise(loss, self.critics, self.critic_lr(step))
        polyak(self.targets, self.critics, self.tau)
        return logged | {"value_loss": value_loss, "policy_loss": policy_loss, "reward_scale": scale}
