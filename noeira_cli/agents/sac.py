"""Soft Actor-Critic (Haarnoja et al., 2018). With more critics and updates it is REDQ (Chen et al., 2021).

CrossQ and FlashSAC share its stochastic actor, and the step that trains that and its temperature.
"""

import math
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import OffPolicyAgent, Problem, q_values, regression
from noeira_cli.agents.recurrent import FIXED, BurnIn, EncodedPolicy, Horizon, RecurrentEncoder
from noeira_cli.errors import UsageError
from noeira_cli.networks import replicas
from noeira_cli.networks.factory import Networks
from noeira_cli.networks.heads import SquashedGaussian
from noeira_cli.networks.mlp import ensemble, random_members
from noeira_cli.networks.optim import Adam, frozen_copy, polyak, trainable
from noeira_cli.replay.uniform import Batch
from noeira_cli.settings import Amount, Count, Fraction, LearningRate, Members, Positive, Rate, Scheduled
from noeira_cli.settings.schedule import Schedule


class Temperature(nn.Module):
    """α, the weight of the entropy bonus: tuned towards a target entropy, or on a schedule."""

    def __init__(
        self, alpha: Scheduled | Literal["auto"], initial: float, lr: Scheduled, target_entropy: float
    ) -> None:
        super().__init__()
        self.schedule = None if alpha == "auto" else Schedule(alpha)
        self.lr, self.target_entropy = Schedule(lr), target_entropy
        self.log_alpha = nn.Parameter(torch.tensor(math.log(initial)))
        self.adam = Adam([self.log_alpha])

    def forward(self, step: Tensor) -> Tensor:
        return self.log_alpha.detach().exp() if self.schedule is None else self.schedule(step).float()

    def tune(self, entropy: Tensor, step: Tensor) -> None:
        """Take one step towards the target entropy, unless α follows a schedule."""
        if self.schedule is None:
            gradient = self.gradient(replicas.mean(entropy) - self.target_entropy)
            self.adam.step([self.log_alpha], [gradient], self.lr(step))

    def gradient(self, excess_entropy: Tensor) -> Tensor:
        """The gradient, in log α, of the loss log α · (entropy − target)."""
        return excess_entropy


class SoftActorCritic(OffPolicyAgent):
    """An agent whose actor maximises the critics' value plus α times its own entropy."""

    privileged_critic = True
    fixed: ClassVar[tuple[str, ...]] = ("critics", "initial_alpha")
    metrics = ("critic_loss", "policy_loss", "alpha", "mean_q", "entropy")
    actor: SquashedGaussian
    actor_adam: Adam
    actor_lr: Schedule
    alpha: Temperature

    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        return self.actor.sample(obs)[0]

    def greedy(self) -> nn.Module:
        return self.actor

    def step_actor(self, q: Tensor, log_prob: Tensor, alpha: Tensor, step: Tensor) -> dict[str, Tensor]:
        """Train the actor, then α, from the values and log-densities of actions that the actor just sampled."""
        loss = (alpha * log_prob - q).mean()
        self.actor_adam.minimise(loss, self.actor, self.actor_lr(step))
        entropy = -log_prob.detach().mean()
        self.alpha.tune(entropy, step)
        return {"policy_loss": loss, "entropy": entropy}


class SAC(SoftActorCritic):
    """Each update trains the critics, every `actor_delay` updates the actor and temperature, and then the targets.

    For images, actor and critics share one encoder, which only the critics train, as in DrQ-v2 (Yarats et al., 2021).
    So it is with an LSTM.
    """

    reads_images = True
    fixed = (*SoftActorCritic.fixed, *FIXED)

    def __init__(
        self,
        problem: Problem,
        networks: Networks,
        actor_lr: LearningRate = 3e-4,
        critic_lr: LearningRate = 3e-4,
        alpha_lr: Amount = 3e-4,
        gamma: Fraction = 0.99,
        tau: Rate = 0.005,
        batch_size: Count = 256,
        alpha: Literal["auto"] | Amount = "auto",
        initial_alpha: Positive = 0.2,
        target_entropy: float | None = None,
        actor_delay: Count = 1,
        critics: Members = 2,
        target_critics: Members = 2,
        actor_q: Literal["min", "mean"] = "min",
        use_rnn: bool = False,
        rnn_size: Count = 64,
        bptt_horizon: Horizon = 16,
        burn_in: BurnIn = 8,
    ) -> None:
        super().__init__(problem, networks)
        if target_critics > critics:
            raise UsageError(f"agent.target_critics ({target_critics}) must be at most agent.critics ({critics}).")
        self.actor_lr, self.critic_lr = Schedule(actor_lr), Schedule(critic_lr)
        self.gamma, self.tau, self.batch_size, self.actor_delay = gamma, tau, batch_size, actor_delay
        self.critic_count, self.target_critics, self.actor_q = critics, target_critics, actor_q

        if networks.cnn is not None:
            networks.cnn.bound_features()
        self.cnn = None if use_rnn else networks.cnn
        self.recurrence = RecurrentEncoder(problem, networks.cnn, rnn_size, bptt_horizon, burn_in) if use_rnn else None
        if self.recurrence is not None:
            self.layout = self.recurrence.layout(self.layout, batch_size)
            problem = problem._replace(observation_size=self.recurrence.outputs)
        if self.cnn is not None:
            problem = problem._replace(observation_size=self.cnn.outputs(problem.observation_size))
        observations, actions = problem.observation_size, problem.action_size
        self.actor = SquashedGaussian(problem.actor_network(networks.actor, 2 * actions))
        self.critic_inputs = observations + actions
        self.critics = ensemble([networks.critic(self.critic_inputs, 1) for _ in range(critics)])
        self.targets = frozen_copy(self.critics)
        self.alpha = Temperature(alpha, initial_alpha, alpha_lr, -actions if target_entropy is None else target_entropy)
        self.actor_adam, self.critic_adam = Adam(trainable(self.actor)), Adam(trainable(self.critic_parts()))

    def critic_parts(self) -> nn.Module:
        """What `critic_adam` trains: the critics, and any LSTM or image encoder before them."""
        encoder = self.recurrence or self.cnn
        return self.critics if encoder is None else nn.ModuleList([self.critics, encoder])

    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        obs = obs if self.recurrence is None else self.recurrence.advance(obs, memory)
        return super().act(obs if self.cnn is None else self.cnn(obs), step, memory)

    def greedy(self) -> nn.Module:
        if self.recurrence is not None:
            return EncodedPolicy(self.recurrence, self.actor)
        return self.actor if self.cnn is None else nn.Sequential(self.cnn, self.actor)

    def update(self, batch: Any, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        alpha = self.alpha(step)
        if self.recurrence is not None:
            batch = self.recurrence.encode(batch)
        if self.cnn is not None:
            with torch.no_grad():
                next_obs = self.cnn(batch.next_obs)
            batch = batch._replace(obs=self.cnn(batch.obs), next_obs=next_obs)
        logged = self.update_critics(batch, alpha, step)
        if actor_turn:
            logged |= self.update_actor(batch.obs.detach(), alpha, step)
        polyak(self.targets, self.critics, self.tau)
        return logged | {"alpha": alpha}

    def update_critics(self, batch: Batch, alpha: Tensor, step: Tensor) -> dict[str, Tensor]:
        """Take one step on the critics. Returns scalars to log, and each transition's `td_error`."""
        with torch.no_grad():
            next_action, next_log_prob = self.actor.sample(batch.next_obs)
            members = random_members(self.critic_count, self.target_critics, step.device)
            next_q = q_values(self.targets, batch.next_obs, next_action, members).amin(0)
            target = batch.reward + batch.discount * (next_q - alpha * next_log_prob)
        loss, logged = regression(q_values(self.critics, batch.obs, batch.action), target, batch.weight)
        self.critic_adam.minimise(loss, self.critic_parts(), self.critic_lr(step))
        return logged

    def update_actor(self, obs: Tensor, alpha: Tensor, step: Tensor) -> dict[str, Tensor]:
        """Take one step on the actor and the temperature. Returns scalars to log."""
        action, log_prob = self.actor.sample(obs)
        q = q_values(self.critics, obs, action)
        return self.step_actor(q.amin(0) if self.actor_q == "min" else q.mean(0), log_prob, alpha, step)
