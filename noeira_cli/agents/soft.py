"""What SAC, CrossQ and FlashSAC share: a stochastic actor, and the step that trains it and its temperature."""

from typing import ClassVar

from torch import Tensor, nn

from noeira_cli.agents.base import OffPolicyAgent
from noeira_cli.networks.heads import SquashedGaussian
from noeira_cli.networks.optim import Adam
from noeira_cli.networks.temperature import Temperature
from noeira_cli.settings.schedule import Schedule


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
