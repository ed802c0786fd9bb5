"""CrossQ (Bhatt et al., 2024): SAC with batch renormalisation in place of target networks."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import Problem, mode, q_values, regression
from noeira_cli.agents.sac import SoftActorCritic, Temperature
from noeira_cli.networks.factory import Network, Networks
from noeira_cli.networks.heads import SquashedGaussian
from noeira_cli.networks.mlp import ensemble
from noeira_cli.networks.optim import Adam, trainable
from noeira_cli.replay.uniform import Batch
from noeira_cli.settings import Amount, BelowOne, Count, Fraction, LearningRate, Members, Natural, Positive
from noeira_cli.settings.schedule import Schedule


class CrossQ(SoftActorCritic):
    """Each network uses and updates batch statistics only in the forward pass that trains it."""

    def __init__(
        self,
        problem: Problem,
        networks: Networks,
        actor_lr: LearningRate = 1e-3,
        critic_lr: LearningRate = 1e-3,
        alpha_lr: Amount = 1e-3,
        gamma: Fraction = 0.99,
        batch_size: Count = 256,
        alpha: Literal["auto"] | Amount = "auto",
        initial_alpha: Positive = 1.0,
        target_entropy: float | None = None,
        actor_delay: Count = 3,
        critics: Members = 2,
        adam_beta1: BelowOne = 0.5,
        renorm_warm_up: Natural = 100_000,
    ) -> None:
        super().__init__(problem, networks)
        self.actor_lr, self.critic_lr = Schedule(actor_lr), Schedule(critic_lr)
        self.gamma, self.batch_size, self.actor_delay = gamma, batch_size, actor_delay

        def renormalised(network: Network, inputs: int, outputs: int) -> nn.Module:
            module = network(inputs, outputs)
            if add_batch_renorm := getattr(module, "add_batch_renorm", None):
                add_batch_renorm(renorm_warm_up)  # any other network brings its own normalisation
            return module

        observations, actions, betas = problem.observation_size, problem.action_size, (adam_beta1, 0.999)
        self.actor = SquashedGaussian(problem.actor_network(partial(renormalised, networks.actor), 2 * actions))
        self.critics = ensemble([renormalised(networks.critic, observations + actions, 1) for _ in range(critics)])
        self.alpha = Temperature(alpha, initial_alpha, alpha_lr, -actions if target_entropy is None else target_entropy)
        self.actor_adam, self.critic_adam = Adam(trainable(self.actor), betas), Adam(trainable(self.critics), betas)

    def update(self, batch: Batch, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        alpha = self.alpha(step)
        logged = self._update_critics(batch, alpha, step)
        if actor_turn:
            logged |= self._update_actor(batch.obs, alpha, step)
        return logged | {"alpha": alpha}

    def _update_critics(self, batch: Batch, alpha: Tensor, step: Tensor) -> dict[str, Tensor]:
        with torch.no_grad(), mode(self.actor, training=False):
            next_action, next_log_prob = self.actor.sample(batch.next_obs)
        # One pass, so that both halves are normalised by the statistics of their mixture.
        both = q_values(self.critics, torch.cat([batch.obs, batch.next_obs]), torch.cat([batch.action, next_action]))
        q, next_q = both.chunk(2, dim=1)
        target = batch.reward + batch.discount * (next_q.detach().amin(0) - alpha * next_log_prob)
        loss, logged = regression(q, target, batch.weight)
        self.critic_adam.minimise(loss, self.critics, self.critic_lr(step))
        return logged

    def _update_actor(self, obs: Tensor, alpha: Tensor, step: Tensor) -> dict[str, Tensor]:
        action, log_prob = self.actor.sample(obs)
        with mode(self.critics, training=False):
            q = q_values(self.critics, obs, action)
        return self.step_actor(q.amin(0), log_prob, alpha, step)
