"""TD-MPC2 (Hansen et al., 2024): planning by MPPI in a learned latent model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from noeira_cli.agents.base import OffPolicyAgent, Problem, Recurrent, mode
from noeira_cli.errors import UsageError
from noeira_cli.networks import replicas
from noeira_cli.networks.factory import Networks
from noeira_cli.networks.heads import SquashedGaussian, gumbel
from noeira_cli.networks.optim import Adam, clip_norm, frozen_copy, gradients, polyak, trainable
from noeira_cli.networks.world_model import WorldModel, from_bins, two_hot
from noeira_cli.replay.ring import Span
from noeira_cli.replay.sequence import Sequences
from noeira_cli.settings import Amount, Count, Fraction, LearningRate, Natural, NonNegative, Positive, Rate
from noeira_cli.settings.schedule import Schedule


@dataclass(frozen=True)
class Search:
    """The MPPI planner's settings."""

    action_size: int
    gamma: float
    horizon: int
    iterations: int
    samples: int
    elites: int
    policy_samples: int
    temperature: float
    min_std: float
    max_std: float


class Planner(Recurrent):
    """MPPI for all environments at once. Its memory is the last plan's mean, from which the next starts."""

    def __init__(self, model: WorldModel, search: Search) -> None:
        super().__init__()
        self.model, self.search, self.memory_size = model, search, search.horizon * search.action_size

    def forward(self, obs: Tensor, memory: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
        """Plan, and return the action and the plan's mean. Plans are [envs, candidates, horizon, action size]."""
        search, z = self.search, self.model.encoder(obs)
        previous = memory.view(len(obs), 1, search.horizon, search.action_size)
        mean = torch.cat([previous[:, :, 1:], torch.zeros_like(previous[:, :, :1])], dim=2)
        std = torch.full_like(mean, search.max_std)
        suggested = [self._follow_prior(z)] if search.policy_samples else []
        for _ in range(search.iterations):
            noise = torch.randn(len(obs), search.samples - search.policy_samples, *mean.shape[2:], device=obs.device)
            plans = torch.cat([*suggested, (mean + std * noise).clamp(-1, 1)], dim=1)
            returns, best = self._returns(z, plans).nan_to_num(0).topk(search.elites, dim=1)
            elites = plans.take_along_dim(best[..., None, None], dim=1)
            weights = (search.temperature * returns).softmax(1)[..., None, None]
            mean = (weights * elites).sum(1, keepdim=True)
            std = (weights * (elites - mean).square()).sum(1, keepdim=True).sqrt().clamp(search.min_std, search.max_std)
        chosen = (search.temperature * returns + gumbel(returns)).argmax(1)
        action = elites[:, :, 0].take_along_dim(chosen[:, None, None], dim=1)[:, 0]
        if explore:
            action = (action + std[:, 0, 0] * torch.randn(action.shape, device=obs.device)).clamp(-1, 1)
        return action, mean.flatten(1)

    def without_search(self) -> nn.Module:
        """The policy prior."""
        return nn.Sequential(self.model.encoder, SquashedGaussian(self.model.prior))

    def _follow_prior(self, start: Tensor) -> Tensor:
        """Roll out the policy prior in the model, to give some of the candidate plans."""
        z, actions = _repeat(start, self.search.policy_samples), []
        for index in range(self.search.horizon):
            actions.append(self.model.sample_prior(z)[0])
            if index + 1 < self.search.horizon:
                z = self.model.dynamics(torch.cat([z, actions[-1]], dim=1))
        return torch.stack(actions, dim=1).unflatten(0, (len(start), -1))

    def _returns(self, start: Tensor, plans: Tensor) -> Tensor:
        """Estimate each plan's return: its predicted rewards, plus the value of its last latent state."""
        model, z = self.model, _repeat(start, plans.shape[1])
        total, discount = z.new_zeros(len(z)), z.new_ones(len(z))
        for action in plans.flatten(0, 1).unbind(1):
            joined = torch.cat([z, action], dim=1)
            total, z = total + discount * from_bins(model.reward(joined)), model.dynamics(joined)
            discount = discount * self.search.gamma
            if model.termination is not None:
                discount = discount * (model.termination(z)[:, 0] <= 0)
        terminal_value = model.two_values(model.critics, z, model.sample_prior(z)[0]).mean(0)
        return (total + discount * terminal_value).view(plans.shape[:2])


class TDMPC2(OffPolicyAgent):
    """Each update trains the model on sequences, then the policy prior on its latents, then moves the targets."""

    replay_kind, network_kinds, uses_planner = "sequences", ("world model",), True
    fixed = ("horizon", "episodic")
    scale: Tensor

    def __init__(
        self,
        problem: Problem,
        networks: Networks,
        learning_rate: LearningRate = 3e-4,
        encoder_lr_scale: NonNegative = 0.3,
        gamma: Fraction | None = None,
        tau: Rate = 0.01,
        batch_size: Count = 256,
        horizon: Span = 3,
        rho: Rate = 0.5,
        consistency_coef: NonNegative = 20.0,
        reward_coef: NonNegative = 0.1,
        value_coef: NonNegative = 0.1,
        termination_coef: NonNegative = 1.0,
        entropy_coef: Amount = 1e-4,
        max_grad_norm: Positive = 20.0,
        episodic: bool = True,
        iterations: Span | None = None,
        num_samples: Count = 512,
        num_elites: Count = 64,
        num_pi_trajs: Natural = 24,
        temperature: Positive = 0.5,
        min_std: NonNegative = 0.05,
        max_std: Positive = 2.0,
    ) -> None:
        super().__init__(problem, networks)
        for name, count in (("num_elites", num_elites), ("num_pi_trajs", num_pi_trajs + 1)):
            if count > num_samples:
                raise UsageError(f"agent.{name} does not fit in agent.num_samples ({num_samples}). Lower it.")
        if min_std > max_std:
            raise UsageError(f"agent.min_std ({min_std}) must be at most agent.max_std ({max_std}).")
        model = networks.critic(problem.observation_size, problem.action_size)
        if not isinstance(model, WorldModel):
            raise UsageError("TD-MPC2 needs a world model. Use network=tdmpc2_5m or network=tdmpc2_1m.")
        self.gamma = min(max(1 - 5 / problem.max_episode_steps, 0.95), 0.995) if gamma is None else gamma
        self.lr, self.entropy_coef = Schedule(learning_rate), Schedule(entropy_coef)
        self.encoder_lr_scale, self.tau, self.batch_size, self.rho = encoder_lr_scale, tau, batch_size, rho
        self.max_grad_norm = max_grad_norm
        self.coefs = {"consistency_loss": consistency_coef, "reward_loss": reward_coef, "critic_loss": value_coef}
        if episodic:
            self.coefs["termination_loss"] = termination_coef
        else:
            model.termination = None
        self.metrics = (*self.coefs, "policy_loss", "mean_q", "q_scale")

        iterations = iterations or (8 if problem.action_size >= 20 else 6)
        counts = horizon, iterations, num_samples, num_elites, num_pi_trajs
        self.planner = Planner(model, Search(problem.action_size, self.gamma, *counts, temperature, min_std, max_std))
        self.layout = self.layout._replace(span=horizon, memory_size=self.planner.memory_size)
        self.targets = frozen_copy(model.critics)
        self.encoder_adam, self.model_adam = Adam(trainable(model.encoder)), Adam(self._latent_parameters())
        self.prior_adam = Adam(trainable(model.prior), eps=1e-5)
        self.register_buffer("scale", torch.ones(()))

    def _latent_parameters(self) -> list[Tensor]:
        model = self.planner.model
        parts = model.dynamics, model.reward, model.termination, model.critics
        return [parameter for part in parts if part is not None for parameter in trainable(part)]

    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        action, plan = self.planner(obs, memory, explore=True)
        memory.copy_(plan)
        return action

    def greedy(self) -> nn.Module:
        return self.planner

    def workloads(self) -> dict[str, int]:
        search = self.planner.search
        planning = self.problem.num_envs * search.samples // 4  # it keeps nothing for a backward pass
        return {"agent.batch_size": self.batch_size * (search.horizon + 1), "env.num_envs": planning}

    def update(self, batch: Sequences, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        latents, logged = self._update_model(batch, step)
        logged |= self._update_prior(latents.detach(), batch.valid, step)
        polyak(self.targets, self.planner.model.critics, self.tau)
        return logged

    def _update_model(self, batch: Sequences, step: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Train the world model, and return its latents and losses. Steps and batch share one axis, steps first."""
        model, weights = self.planner.model, self._step_weights(batch.valid)
        reward, terminated = batch.reward.flatten(), batch.terminated.flatten()
        with torch.no_grad(), mode(self.targets, training=False):
            next_z = model.encoder(batch.next_obs.flatten(0, 1))
            next_q = model.two_values(self.targets, next_z, model.sample_prior(next_z)[0]).amin(0)
            target = reward + self.gamma * (1 - terminated) * next_q

        latents = [model.encoder(batch.obs)]
        for action in batch.action:
            latents.append(model.dynamics(torch.cat([latents[-1], action], dim=1)))
        joined = torch.cat([torch.cat(latents[:-1]), batch.action.flatten(0, 1)], dim=1)
        predicted, q = torch.cat(latents[1:]), model.critics(joined)
        losses = {
            "consistency_loss": (weights * (predicted - next_z).square().mean(1)).mean(),
            "reward_loss": (weights * _cross_entropy(model.reward(joined), reward)).mean(),
            "critic_loss": (weights * _cross_entropy(q, target)).mean(),
        }
        if model.termination is not None:
            ending = model.termination(predicted)[:, 0]
            losses["termination_loss"] = binary_cross_entropy_with_logits(ending, terminated, batch.valid.flatten())

        encoder, rest = trainable(model.encoder), self._latent_parameters()
        loss = torch.stack([self.coefs[name] * value for name, value in losses.items()]).sum()
        grads = clip_norm(gradients(loss, encoder + rest), self.max_grad_norm)
        self.encoder_adam.step(encoder, grads[: len(encoder)], self.encoder_lr_scale * self.lr(step))
        self.model_adam.step(rest, grads[len(encoder) :], self.lr(step))
        return torch.cat(latents), losses

    def _update_prior(self, latents: Tensor, valid: Tensor, step: Tensor) -> dict[str, Tensor]:
        model = self.planner.model
        action, entropy = model.sample_prior(latents)
        q = model.two_values(model.critics, latents, action).mean(0)
        first = q[: valid.shape[1]].detach()
        self.scale.lerp_(replicas.mean(_percentile_range(first)).clamp(min=1), 0.01)
        weights = self._step_weights(torch.cat([valid[:1], valid]))
        loss = -(weights * (q / self.scale + self.entropy_coef(step) * entropy)).mean()
        self.prior_adam.minimise(loss, model.prior, self.lr(step), self.max_grad_norm)
        return {"policy_loss": loss, "mean_q": first.mean(), "q_scale": self.scale.clone()}

    def _step_weights(self, valid: Tensor) -> Tensor:
        """Weight step t by ρ^t, and by 0 beyond the episode's end: [steps, B] -> [steps × B]."""
        return (valid * self.rho ** torch.arange(len(valid), device=valid.device)[:, None]).flatten()


def _repeat(z: Tensor, times: int) -> Tensor:
    return z[:, None].expand(-1, times, -1).flatten(0, 1)


def _cross_entropy(logits: Tensor, value: Tensor) -> Tensor:
    return -(two_hot(value) * logits.log_softmax(-1)).sum(-1)


def _percentile_range(values: Tensor) -> Tensor:
    """Return the distance from the 5th percentile to the 95th."""
    ordered, last = values.sort().values, len(values) - 1

    def percentile(share: float) -> Tensor:
        below = int(share * last)
        return ordered[below].lerp(ordered[min(below + 1, last)], share * last - below)

    return percentile(0.95) - percentile(0.05)
