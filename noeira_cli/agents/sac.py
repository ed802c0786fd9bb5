"""Soft Actor-Critic (Haarnoja et al., 2018), with twin critics and a tuned temperature."""

import math

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import Agent
from noeira_cli.networks.heads import SquashedGaussian
from noeira_cli.networks.mlp import Network, ensemble
from noeira_cli.networks.optim import Adam, frozen_copy, polyak
from noeira_cli.networks.schedule import Schedule
from noeira_cli.ranges import Count, Fraction, LearningRate, NonNegative, Positive, Rate
from noeira_cli.replay.uniform import Batch


class SAC(Agent):
    """Each update trains the critics, then the actor and temperature, then moves the targets."""

    discrete = False
    metrics = ("critic_loss", "policy_loss", "alpha", "mean_q", "entropy")

    def __init__(
        self,
        observation_size: int,
        actions: int,
        network: Network,
        actor_lr: LearningRate = 3e-4,
        critic_lr: LearningRate = 3e-4,
        alpha_lr: NonNegative | LearningRate = 3e-4,
        gamma: Fraction = 0.99,
        tau: Rate = 0.005,
        batch_size: Count = 256,
        initial_alpha: Positive = 0.2,
        target_entropy: float | None = None,
    ) -> None:
        super().__init__()
        self.actor_lr, self.critic_lr, self.alpha_lr = Schedule(actor_lr), Schedule(critic_lr), Schedule(alpha_lr)
        self.gamma, self.tau, self.batch_size = gamma, tau, batch_size
        self.target_entropy = -actions if target_entropy is None else target_entropy

        self.actor = SquashedGaussian(network(observation_size, 2 * actions))
        self.critics = ensemble(network, 2, observation_size + actions, 1)
        self.targets = frozen_copy(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(initial_alpha)))
        self.actor_adam = Adam(list(self.actor.parameters()))
        self.critic_adam = Adam(list(self.critics.parameters()))
        self.alpha_adam = Adam([self.log_alpha])

    def act(self, obs: Tensor, step: Tensor) -> Tensor:
        return self.actor.sample(obs)[0]

    def greedy(self) -> nn.Module:
        return self.actor

    def update(self, batch: Batch, step: Tensor) -> dict[str, Tensor]:
        alpha = self.log_alpha.detach().exp()
        logged = self._update_critics(batch, alpha, step) | self._update_actor(batch.obs, alpha, step)
        polyak(self.targets, self.critics, self.tau)
        return logged | {"alpha": alpha}

    def _update_critics(self, batch: Batch, alpha: Tensor, step: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            next_action, next_log_prob = self.actor.sample(batch.next_obs)
            next_value = _q(self.targets, batch.next_obs, next_action).amin(0) - alpha * next_log_prob
            target = batch.reward + self.gamma * (1 - batch.terminated) * next_value
        q = _q(self.critics, batch.obs, batch.action)
        loss = 0.5 * (q - target).square().mean(1).sum()
        parameters = list(self.critics.parameters())
        self.critic_adam.step(parameters, torch.autograd.grad(loss, parameters), self.critic_lr(step))
        return {"critic_loss": loss, "mean_q": q.mean()}

    def _update_actor(self, obs: Tensor, alpha: Tensor, step: Tensor) -> dict[str, Tensor]:
        action, log_prob = self.actor.sample(obs)
        loss = (alpha * log_prob - _q(self.critics, obs, action).amin(0)).mean()
        parameters = list(self.actor.parameters())
        self.actor_adam.step(parameters, torch.autograd.grad(loss, parameters), self.actor_lr(step))

        # The temperature's loss is log_alpha * (entropy - target), so this is its gradient.
        entropy = -log_prob.detach().mean()
        self.alpha_adam.step([self.log_alpha], [entropy - self.target_entropy], self.alpha_lr(step))
        return {"policy_loss": loss, "entropy": entropy}


def _q(critics: nn.Module, obs: Tensor, action: Tensor) -> Tensor:
    """Each critic's values: [critics, B]."""
    return critics(torch.cat([obs, action], dim=-1)).squeeze(-1)
