"""Behaviour cloning (Pomerleau, 1989): the policy is fitted to the data's actions, and rewards play no part."""

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import OffPolicyAgent, Problem
from noeira_cli.networks.factory import Networks
from noeira_cli.networks.heads import Categorical
from noeira_cli.networks.optim import Adam, trainable
from noeira_cli.replay.uniform import Batch
from noeira_cli.settings import Count, LearningRate
from noeira_cli.settings.schedule import Schedule


class BC(OffPolicyAgent):
    """The loss is the squared error of continuous actions, and the cross-entropy of discrete ones."""

    actions = ("continuous", "discrete")
    needs_dataset = "always"
    privileged_critic = reads_images = True
    metrics = ("policy_loss",)
    gamma = 1.0

    def __init__(
        self, problem: Problem, networks: Networks, actor_lr: LearningRate = 1e-3, batch_size: Count = 256
    ) -> None:
        super().__init__(problem, networks)
        self.actor_lr, self.batch_size = Schedule(actor_lr), batch_size
        if networks.cnn is not None:
            problem = problem._replace(observation_size=networks.cnn.outputs(problem.observation_size))
        body = problem.actor_network(networks.actor, sum(problem.choices) or problem.action_size)
        body = body if networks.cnn is None else nn.Sequential(networks.cnn, body)
        self.actor = nn.Sequential(body, Categorical(problem.choices) if problem.choices else nn.Tanh())
        self.actor_adam = Adam(trainable(self.actor))

    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        body, head = self.actor
        return head.sample(body(obs)) if isinstance(head, Categorical) else self.actor(obs)

    def greedy(self) -> nn.Module:
        return self.actor

    def update(self, batch: Batch, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        body, head = self.actor
        if isinstance(head, Categorical):
            error = -head.score(body(batch.obs), batch.action)[0]
        else:
            error = (self.actor(batch.obs) - batch.action).square().mean(1)
        loss = torch.mean(batch.weight * error)
        self.actor_adam.minimise(loss, self.actor, self.actor_lr(step))
        return {"policy_loss": loss, "td_error": error}
