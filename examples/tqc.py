"""Truncated Quantile Critics (Kuznetsov et al., 2020), as a variant of SAC.

noeira check-agent agent._target_=examples/tqc.py:TQC
noeira train env=pendulum agent._target_=examples/tqc.py:TQC agent.dropped=3
"""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from noeira_cli import SAC, Adam, Batch, UsageError, ensemble, frozen_copy, trainable


class TQC(SAC):
    """Each critic predicts quantiles of the return. The target leaves out the highest, which curbs overestimation."""

    def __init__(self, problem, networks, quantiles: int = 25, dropped: int = 2, **settings) -> None:
        super().__init__(problem, networks, **settings)
        if not 0 <= dropped < quantiles:
            raise UsageError(f"agent.dropped must be from 0 to {quantiles - 1}, not {dropped}.")
        self.kept = self.critic_count * (quantiles - dropped)
        self.critics = ensemble([networks.critic(self.critic_inputs, quantiles) for _ in range(self.critic_count)])
        self.targets, self.critic_adam = frozen_copy(self.critics), Adam(trainable(self.critic_parts()))
        self.register_buffer("levels", torch.linspace(0.5, quantiles - 0.5, quantiles) / quantiles)

    def update_critics(self, batch: Batch, alpha: Tensor, step: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            next_action, log_prob = self.actor.sample(batch.next_obs)
            pooled = torch.cat(self.targets(torch.cat([batch.next_obs, next_action], 1)).unbind(), dim=1)
            soft = pooled.topk(self.kept, largest=False).values - alpha * log_prob[:, None]
            target = batch.reward[:, None] + batch.discount[:, None] * soft  # [batch, kept]

        atoms = self.critics(torch.cat([batch.obs, batch.action], 1))  # [critics, batch, quantiles]
        predicted, wanted = torch.broadcast_tensors(atoms[..., None], target[:, None])
        tilt = torch.where(predicted < wanted, self.levels[:, None], 1 - self.levels[:, None])
        each = (tilt * huber_loss(predicted, wanted, reduction="none")).mean((0, 2, 3))
        loss = (batch.weight * each).mean()
        self.critic_adam.minimise(loss, self.critic_parts(), self.critic_lr(step))
        spread, error = atoms[..., -1] - atoms[..., 0], atoms.mean((0, 2)) - target.mean(1)
        return {"critic_loss": loss, "mean_q": atoms.mean(), "spread": spread.mean(), "td_error": error.abs()}

    def update_actor(self, obs: Tensor, alpha: Tensor, step: Tensor) -> dict[str, Tensor]:
        action, log_prob = self.actor.sample(obs)
        return self.step_actor(self.critics(torch.cat([obs, action], 1)).mean((0, 2)), log_prob, alpha, step)
