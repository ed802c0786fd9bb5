"""TD3 (Fujimoto et al., 2018). With one critic and no target noise it is DDPG (Lillicrap et al., 2016)."""

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import OffPolicyAgent, Problem, q_values, regression
from noeira_cli.networks.factory import Networks
from noeira_cli.networks.mlp import ensemble
from noeira_cli.networks.optim import Adam, frozen_copy, polyak, trainable
from noeira_cli.replay.uniform import Batch
from noeira_cli.settings import Amount, Count, Fraction, LearningRate, Members, NonNegative, Rate
from noeira_cli.settings.schedule import Exploration, Schedule


class TD3(OffPolicyAgent):
    """Each update trains the critics. Every `actor_delay` updates, the actor (on the first critic) and targets too."""

    privileged_critic = True
    fixed = ("critics",)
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
    ) -> None:
        super().__init__(problem, networks)
        self.actor_lr, self.critic_lr = Schedule(actor_lr), Schedule(critic_lr)
        self.exploration_noise = Exploration(exploration_noise, "exploration_noise")
        self.target_noise = Schedule(target_noise)
        self.gamma, self.tau, self.batch_size, self.actor_delay = gamma, tau, batch_size, actor_delay
        self.target_noise_clip = target_noise_clip

        observations, actions = problem.observation_size, problem.action_size
        self.actor = nn.Sequential(problem.actor_network(networks.actor, actions), nn.Tanh())
        self.critics = ensemble([networks.critic(observations + actions, 1) for _ in range(critics)])
        self.target_actor, self.targets = frozen_copy(self.actor), frozen_copy(self.critics)
        self.actor_adam, self.critic_adam = Adam(trainable(self.actor)), Adam(trainable(self.critics))

    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        action = self.actor(obs)
        return (action + self.exploration_noise(step) * torch.randn(action.shape, device=obs.device)).clamp(-1, 1)

    def greedy(self) -> nn.Module:
        return self.actor

    def update(self, batch: Batch, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        with torch.no_grad():
            noise = self.target_noise(step) * torch.randn(batch.action.shape, device=step.device)
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_action = (self.target_actor(batch.next_obs) + noise).clamp(-1, 1)
            target = batch.reward + batch.discount * q_values(self.targets, batch.next_obs, next_action).amin(0)
        loss, logged = regression(q_values(self.critics, batch.obs, batch.action), target, batch.weight)
        self.critic_adam.minimise(loss, self.critics, self.critic_lr(step))

        if actor_turn:
            first = step.new_zeros(1)
            logged["policy_loss"] = -q_values(self.critics, batch.obs, self.actor(batch.obs), first).mean()
            self.actor_adam.minimise(logged["policy_loss"], self.actor, self.actor_lr(step))
            polyak(self.targets, self.critics, self.tau)
            polyak(self.target_actor, self.actor, self.tau)
        return logged | {"noise": self.exploration_noise(step)}
