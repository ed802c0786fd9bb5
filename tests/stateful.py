"""Users' agents, networks and tasks that keep state in Python. They are tiny, so that they trace quickly."""

import numpy as np
import torch
from tasks import Match, Slider
from torch import nn

from noeira_cli import OffPolicyAgent


class Pull(OffPolicyAgent):
    """Moves its one number the share `tau` of the way to `goal`."""

    def __init__(self, problem, networks, batch_size=4):
        super().__init__(problem, networks)
        self.batch_size, self.gamma, self.tau, self.goal = batch_size, 0.9, 0.01, 1.0
        self.actor = networks.actor(problem.observation_size, problem.action_size)
        self.register_buffer("x", torch.zeros(()))

    def act(self, obs, step, memory):
        return self.actor(obs).tanh()

    def greedy(self):
        return self.actor

    def update(self, batch, step, actor_turn=True):
        self.x += self.tau * (self.goal - self.x)
        return {"x": self.x}


class Late(Pull):
    """Its goal moves after 60 updates."""

    calls = 0

    def update(self, batch, step, actor_turn=True):
        self.calls += 1
        self.goal = 5.0 if self.calls > 60 else 1.0
        return super().update(batch, step)


class Noisy(Pull):
    def update(self, batch, step, actor_turn=True):
        self.x += np.random.rand()
        return super().update(batch, step)


class MovesWhileActing(Pull):
    """`act` changes what `update` reads, behind a host read that no trace gets past."""

    def act(self, obs, step, memory):
        if step.item() == 132:
            self.goal = 5.0
        return super().act(obs, step, memory)


class WithTorchAdam(Pull):
    def __init__(self, problem, networks, batch_size=4):
        super().__init__(problem, networks, batch_size)
        self.optimiser = torch.optim.Adam(self.actor.parameters(), 1e-2)

    def update(self, batch, step, actor_turn=True):
        loss = (self.actor(batch.obs)[:, 0] - batch.reward).square().mean()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return {"loss": loss.detach()}


class Fading(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.scale = 1.0

    def forward(self, x):
        self.scale *= 0.99
        return self.scale * super().forward(x)


class Clock:
    ticks = 0

    def tick(self):
        self.ticks += 1
        return self.ticks


class Curriculum(Match):
    """Pays a bonus from its 30th step, which a helper object counts."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.clock = Clock()

    def step(self, action):
        reward, ended = super().step(action)
        return reward + 100 * (self.clock.tick() >= 30), ended


class SlidingCurriculum(Slider):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.clock = Clock()

    def step(self, action):
        reward, ended = super().step(action)
        return 0 * reward + self.clock.tick(), ended
