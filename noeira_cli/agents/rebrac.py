"""ReBRAC (Tarasov et al., 2023): TD3 whose actor and targets both pay for leaving the data's actions."""

from typing import Any

import torch
from torch import Tensor

from noeira_cli.agents.base import Problem, q_values
from noeira_cli.agents.td3 import TD3
from noeira_cli.errors import UsageError
from noeira_cli.networks.factory import Networks
from noeira_cli.replay.uniform import Batch
from noeira_cli.replay.windows import Windows
from noeira_cli.settings import Amount
from noeira_cli.settings.schedule import Schedule


class ReBRAC(TD3):
    """Its critics have layer norm. It samples pairs of steps, since a target needs the action that came next."""

    needs_dataset = "to start"

    def __init__(
        self, problem: Problem, networks: Networks, actor_bc: Amount = 0.05, critic_bc: Amount = 0.01, **td3: Any
    ) -> None:
        super().__init__(problem, networks.with_layer_norm_critics(), **td3)
        if self.recurrence is not None:
            raise UsageError("ReBRAC has no recurrent form. Drop agent.use_rnn, or use agent=td3_bc.")
        self.actor_bc, self.critic_bc = Schedule(actor_bc), Schedule(critic_bc)
        self.layout = self.layout._replace(window=2)

    def update(self, batch: Windows, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        first = Batch(*(field[:, 0] for field in batch[:-1]))
        with torch.no_grad():
            next_action = self.smoothed_action(first.next_obs, step)
            distance = (next_action - batch.action[:, -1]).square().sum(1)
            penalty = self.critic_bc(step).float() * distance * ~batch.starts[:, 1:].any(1)  # none after a time limit
            next_value = q_values(self.targets, first.next_obs, next_action).amin(0) - penalty
        return self.learn(first, next_value, step, actor_turn)

    def actor_loss(self, batch: Batch, step: Tensor) -> Tensor:
        action = self.actor(batch.obs)
        q = q_values(self.critics, batch.obs, action).amin(0)
        distance = (action - batch.action).square().sum(1)
        return (self.actor_bc(step).float() * distance - q / q.detach().abs().mean()).mean()
