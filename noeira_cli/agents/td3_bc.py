"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor also keeps near the data's actions."""

from typing import Any

from torch import Tensor

from noeira_cli.agents.base import Problem, q_values
from noeira_cli.agents.td3 import TD3
from noeira_cli.networks.factory import Networks
from noeira_cli.replay.uniform import Batch
from noeira_cli.settings import Amount
from noeira_cli.settings.schedule import Schedule


class TD3BC(TD3):
    """The actor maximises the first critic's value, scaled to a mean size of `alpha`, less its squared error."""

    needs_dataset = "to start"

    def __init__(self, problem: Problem, networks: Networks, alpha: Amount = 2.5, **td3: Any) -> None:
        super().__init__(problem, networks, **td3)
        self.alpha = Schedule(alpha)

    def actor_loss(self, batch: Batch, step: Tensor) -> Tensor:
        action = self.actor(batch.obs)
        q = q_values(self.critics, batch.obs, action, step.new_zeros(1))
        scale = self.alpha(step).float() / q.detach().abs().mean()
        return (action - batch.action).square().mean() - scale * q.mean()
