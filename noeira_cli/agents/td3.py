"""TD3 (Fujimoto et al., 2018). With one critic and no target noise it is DDPG (Lillicrap et al., 2016)."""

from typing import Any

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import OffPolicyAgent, Problem, q_values, regression
from noeira_cli.agents.recurrent import FIXED, BurnIn, EncodedPolicy, Horizon, RecurrentEncoder
from noeira_cli.networks.factory import Networks
from noeira_cli.networks.mlp import ensemble
from noeira_cli.networks.optim import Adam, frozen_copy, polyak, trainable
from noeira_cli.replay.uniform import Batch
from noeira_cli.settings import Amount, Count, Fraction, LearningRate, Members, NonNegative, Rate
from noeira_cli.settings.schedule import Exploration, Schedule


class TD3(OffPolicyAgent):
    """Each update trains the critics. Every `actor_delay` updates, the actor (on the first critic) and targets too."""

    privileged_critic = True
    fixed = ("critics", *FIXED)
    metrics = ("critic_loss", "policy_loss", "mean_q", "noise")

    def __init__(
        self,
        problem: Problem,
        networks: Networks,
        actor_lr: LearningRate = 3e-4,
        critic_lr: LearningRate = 3e-4,
        gamma: Fraction = 0.99,
        tau: Rate = 0.005,
        batch_size: Count = 256,
        exploration_noise: Amount = 0.1,
        target_noise: Amount = 0.2,
        target_noise_clip: NonNegative = 0.5,
        actor_delay: Count = 2,
        critics: Members = 2,
        use_rnn: bool = False,
        rnn_size: Count = 64,
        bptt_horizon: Horizon = 16,
        burn_in: BurnIn = 8,
    ) -> None:
        super().__init__(problem, networks)
        self.actor_lr, self.critic_lr = Schedule(actor_lr), Schedule(critic_lr)
        self.exploration_noise = Exploration(exploration_noise, "exploration_noise")
        self.target_noise = Schedule(target_noise)
        self.gamma, self.tau, self.batch_size, self.actor_delay = gamma, tau, batch_size, actor_delay
        self.target_noise_clip = target_noise_clip

        self.recurrence = RecurrentEncoder(problem, None, rnn_size, bptt_horizon, burn_in) if use_rnn else None
        if self.recurrence is not None:
            self.layout = self.recurrence.layout(self.layout, batch_size)
            problem = problem._replace(observation_size=self.recurrence.outputs)
        observations, actions = problem.observation_size, problem.action_size
        self.actor = nn.Sequential(problem.actor_network(networks.actor, actions), nn.Tanh())
        self.critics = ensemble([networks.critic(observations + actions, 1) for _ in range(critics)])
        self.target_actor, self.targets = frozen_copy(self.actor), frozen_copy(self.critics)
        self.actor_adam, self.critic_adam = Adam(trainable(self.actor)), Adam(trainable(self.critic_parts()))

    def critic_parts(self) -> nn.Module:
        """What `critic_adam` trains: the critics, and any LSTM before them."""
        return self.critics if self.recurrence is None else nn.ModuleList([self.critics, self.recurrence])

    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        action = self.actor(obs if self.recurrence is None else self.recurrence.advance(obs, memory))
        return (action + self.exploration_noise(step) * torch.randn(action.shape, device=obs.device)).clamp(-1, 1)

    def greedy(self) -> nn.Module:
        return self.actor if self.recurrence is None else EncodedPolicy(self.recurrence, self.actor)

    def adopt_actor(self) -> None:
        self.target_actor.load_state_dict(self.actor.state_dict())

    def update(self, batch: Any, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        if self.recurrence is not None:
            batch = self.recurrence.encode(batch)
        with torch.no_grad():
            next_value = q_values(self.targets, batch.next_obs, self.smoothed_action(batch.next_obs, step)).amin(0)
        return self.learn(batch, next_value, step, actor_turn)

    def smoothed_action(self, next_obs: Tensor, step: Tensor) -> Tensor:
        """The target actor's action, with clipped noise."""
        noise = self.target_noise(step) * torch.randn((len(next_obs), self.problem.action_size), device=step.device)
        noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
        return (self.target_actor(next_obs) + noise).clamp(-1, 1)

    def learn(self, batch: Batch, next_value: Tensor, step: Tensor, actor_turn: bool) -> dict[str, Tensor]:
        """The rest of an update, once each `next_obs` has its value."""
        target = batch.reward + batch.discount * next_value
        loss, logged = regression(q_values(self.critics, batch.obs, batch.action), target, batch.weight)
        self.critic_adam.minimise(loss, self.critic_parts(), self.critic_lr(step))

        if actor_turn:
            logged["policy_loss"] = self.actor_loss(batch._replace(obs=batch.obs.detach()), step)
            self.actor_adam.minimise(logged["policy_loss"], self.actor, self.actor_lr(step))
            polyak(self.targets, self.critics, self.tau)
            polyak(self.target_actor, self.actor, self.tau)
        return logged | {"noise": self.exploration_noise(step)}

    def actor_loss(self, batch: Batch, step: Tensor) -> Tensor:
        """What the actor minimises."""
        return -q_values(self.critics, batch.obs, self.actor(batch.obs), step.new_zeros(1)).mean()
