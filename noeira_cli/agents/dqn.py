"""Deep Q-learning (Mnih et al., 2015)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from noeira_cli.agents.base import Agent
from noeira_cli.errors import UsageError
from noeira_cli.networks.heads import Argmax
from noeira_cli.networks.mlp import Network
from noeira_cli.networks.optim import Adam, clip_norm, frozen_copy
from noeira_cli.networks.schedule import Schedule
from noeira_cli.ranges import Count, Fraction, LearningRate, Positive, Probability
from noeira_cli.replay.uniform import Batch

MAX_ACTIONS = 10_000


class DQN(Agent):
    """One value per action, or per combination of MultiDiscrete actions; ε-greedy exploration."""

    discrete = True
    metrics = ("critic_loss", "mean_q", "epsilon")

    def __init__(
        self,
        observation_size: int,
        actions: int,
        network: Network,
        critic_lr: LearningRate = 1e-3,
        gamma: Fraction = 0.99,
        batch_size: Count = 64,
        epsilon: Probability = 0.05,
        target_every: Count = 128,
        max_grad_norm: Positive = 10.0,
    ) -> None:
        super().__init__()
        if actions > MAX_ACTIONS:
            raise UsageError(
                f"DQN scores every action, and this task has {actions:,}. It takes at most {MAX_ACTIONS:,}: "
                "give the task fewer choices, or a Box action space and agent=sac."
            )
        self.actions, self.gamma, self.batch_size = actions, gamma, batch_size
        self.target_every, self.max_grad_norm = target_every, max_grad_norm
        self.lr, self.epsilon = Schedule(critic_lr), Schedule(epsilon)
        self.policy = Argmax(network(observation_size, actions))
        self.target = frozen_copy(self.policy.values)
        self.adam = Adam(list(self.policy.parameters()))

    def act(self, obs: Tensor, step: Tensor) -> Tensor:
        greedy = self.policy(obs)
        explore = torch.rand(greedy.shape, device=obs.device) < self.epsilon(step)
        return torch.where(explore, torch.randint(self.actions, greedy.shape, device=obs.device), greedy)

    def greedy(self) -> nn.Module:
        return self.policy

    def update(self, batch: Batch, step: Tensor) -> dict[str, Tensor]:
        parameters = list(self.policy.parameters())
        with torch.no_grad():
            refresh = self.adam.count % self.target_every == 0
            for old, new in zip(self.target.parameters(), parameters, strict=True):
                old.copy_(torch.where(refresh, new, old))
            target = batch.reward + self.gamma * (1 - batch.terminated) * self.target(batch.next_obs).amax(1)
        q = self.policy.values(batch.obs).gather(1, batch.action.long()).squeeze(1)
        loss = smooth_l1_loss(q, target)
        self.adam.step(parameters, clip_norm(torch.autograd.grad(loss, parameters), self.max_grad_norm), self.lr(step))
        return {"critic_loss": loss, "mean_q": q.mean(), "epsilon": self.epsilon(step)}
