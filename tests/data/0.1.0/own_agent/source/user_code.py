"""The user's classes that the runs beside this file name. They use only what 0.1.0's manual showed, and never change."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from noeira_cli import Adam, ObservationGroups, OffPolicyAgent, Task, frozen_copy, polyak, trainable


class Plain(OffPolicyAgent):
    """A deterministic actor and one critic, with a count of its own and a metric that it does not list."""

    def __init__(self, problem, networks, batch_size: int = 256, gamma: float = 0.99, **unused):
        super().__init__(problem, networks)
        self.batch_size, self.gamma = batch_size, gamma
        self.actor = nn.Sequential(networks.actor(problem.observation_size, problem.action_size), nn.Tanh())
        self.critic = networks.critic(problem.observation_size + problem.action_size, 1)
        self.target = frozen_copy(self.critic)
        self.actor_adam, self.critic_adam = Adam(trainable(self.actor)), Adam(trainable(self.critic))
        self.register_buffer("count", torch.zeros(()))

    def act(self, obs, step, memory):
        action = self.actor(obs)
        return (action + 0.1 * torch.randn_like(action)).clamp(-1, 1)

    def greedy(self):
        return self.actor

    def update(self, batch, step, actor_turn=True):
        def q(critic, obs, action):
            return critic(torch.cat([obs, action], 1))[:, 0]

        with torch.no_grad():
            wanted = batch.reward + batch.discount * q(self.target, batch.next_obs, self.actor(batch.next_obs))
        loss = (q(self.critic, batch.obs, batch.action) - wanted).square().mean()
        self.critic_adam.minimise(loss, self.critic, 1e-3)
        self.actor_adam.minimise(-q(self.critic, batch.obs, self.actor(batch.obs)).mean(), self.actor, 1e-3)
        polyak(self.target, self.critic, 0.005)
        self.count += 1
        return {"critic_loss": loss, "count": self.count}


class Reach(Task):
    """Move a point to its goal on a line, in steps of a quarter."""

    def __init__(self, num_envs):
        super().__init__()
        self.observation_space = Dict({name: Box(-9, 9, (1,)) for name in ("achieved_goal", "desired_goal")})
        self.action_space = Discrete(3, start=-1)
        self.register_buffer("both", torch.zeros(num_envs, 2))

    def reset(self, mask):
        self.both = torch.where(mask[:, None], (4 * torch.rand_like(self.both)).round() / 4, self.both)

    def observe(self):
        return {"achieved_goal": self.both[:, :1], "desired_goal": self.both[:, 1:]}

    def compute_reward(self, achieved, desired):
        return -(achieved != desired).any(1).float()

    def metrics(self):
        return {"is_success": (self.both[:, 0] == self.both[:, 1]).float()}

    def step(self, action):
        self.both[:, 0] += action / 4
        reward = self.compute_reward(self.both[:, :1], self.both[:, 1:])
        return reward, reward == 0


class Lamp(Task):
    """A picture of one brightness, which is the best action."""

    def __init__(self, num_envs):
        super().__init__()
        self.observation_space = ObservationGroups({"view": Box(0, 255, (6, 6, 1), np.uint8)})
        self.action_space = Box(0, 1, (1,))
        self.register_buffer("level", torch.zeros(num_envs))

    def reset(self, mask):
        self.level = torch.where(mask, torch.rand_like(self.level), self.level)

    def observe(self):
        return {"view": (255 * self.level).to(torch.uint8)[:, None, None, None].expand(-1, 6, 6, 1)}

    def step(self, action):
        return -(action[:, 0] - self.level).abs(), torch.zeros_like(self.level, dtype=torch.bool)
