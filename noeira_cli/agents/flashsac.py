"""FlashSAC (2026): SAC with normalised residual networks, a categorical critic, scaled rewards and held noise."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Literal

import torch
from annotated_types import Interval
from torch import Tensor, nn

from noeira_cli.agents.base import Problem, mode
from noeira_cli.agents.sac import SoftActorCritic, Temperature
from noeira_cli.errors import UsageError
from noeira_cli.networks import replicas
from noeira_cli.networks.factory import BinWriter, Networks, Step
from noeira_cli.networks.heads import SquashedGaussian
from noeira_cli.networks.mlp import ensemble, product, stack
from noeira_cli.networks.norms import BatchNorm, Normaliser, RMSNorm
from noeira_cli.networks.optim import Adam, frozen_copy, polyak, trainable
from noeira_cli.replay.uniform import Batch
from noeira_cli.settings import COSINE, Amount, Count, Fraction, LearningRate, Members, Positive, Rate, Scheduled
from noeira_cli.settings.schedule import Schedule

MAX_VALUE = 5.0
"""The critics' atoms span ±MAX_VALUE, in scaled rewards."""
ALL_ROWS = slice(None)


class NormalisedLayer(nn.Module):
    """A linear layer without a bias, then batch norm and ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.norm = _orthogonal(inputs, outputs), BatchNorm(outputs)

    def forward(self, x: Tensor, rows: slice = ALL_ROWS) -> Tensor:
        return self.norm(product(x, self.weight), rows).relu()

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        return [writer.linear(name, self.weight.T), *writer.steps_of(self.norm, f"{name}.norm"), {"op": "relu"}]


class ResidualBlock(nn.Module):
    """Adds two normalised layers, which widen and then narrow again, to its input."""

    def __init__(self, width: int, widening: int) -> None:
        super().__init__()
        self.up, self.down = NormalisedLayer(width, widening * width), NormalisedLayer(widening * width, width)

    def forward(self, x: Tensor, rows: slice = ALL_ROWS) -> Tensor:
        return x[..., rows, :] + self.down(self.up(x), rows)

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        layers = [*writer.steps_of(self.up, f"{name}.up"), *writer.steps_of(self.down, f"{name}.down")]
        return [{"op": "keep"}, *layers, {"op": "add_kept"}]


class FlashNetwork(nn.Module):
    """Batch norm, a linear embedding, a residual block for each entry of `hidden`, RMS norm, and a linear head.

    With no `widening` it is XQC's plain trunk: batch norm, a normalised layer for each entry, and the head.
    """

    network_kind = "flash"

    def __init__(
        self, inputs: int, outputs: int, hidden: Sequence[Count] = (256, 256), widening: Count | None = 4
    ) -> None:
        super().__init__()
        if not hidden or (widening and len(set(hidden)) > 1):
            raise UsageError(
                "network.hidden and network.actor_hidden list the residual blocks, which share one width, "
                f"as in [256, 256]. Got {list(hidden)}."
            )
        self.input_norm = BatchNorm(inputs, raw_inputs=True)
        self.embedding = _orthogonal(inputs, hidden[0]) if widening else None
        self.blocks = nn.ModuleList(
            [ResidualBlock(width, widening) for width in hidden]
            if widening
            else [NormalisedLayer(*sizes) for sizes in pairwise([inputs, *hidden])]
        )
        self.output_norm = RMSNorm(hidden[-1]) if widening else nn.Identity()
        self.head, self.bias = _orthogonal(hidden[-1], outputs), nn.Parameter(torch.zeros(1, outputs))

    def forward(self, x: Tensor, rows: slice = ALL_ROWS) -> Tensor:
        """Return the outputs of `rows`. The other rows only count towards the batch's statistics."""
        x = self.input_norm(x)
        x = x if self.embedding is None else product(x, self.embedding)
        for block in self.blocks:
            x = block(x, rows if block is self.blocks[-1] else ALL_ROWS)
        with torch.autocast(x.device.type, enabled=False):
            return product(self.output_norm(x), self.head) + self.bias

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        steps = writer.steps_of(self.input_norm, f"{name}.input_norm")
        steps += [] if self.embedding is None else [writer.linear(f"{name}.embedding", self.embedding.T)]
        steps += [step for index, block in enumerate(self.blocks) for step in writer.steps_of(block, f"{name}.{index}")]
        steps += writer.steps_of(self.output_norm, f"{name}.output_norm")
        return [*steps, writer.linear(f"{name}.head", self.head.T, self.bias[0])]


def _orthogonal(inputs: int, outputs: int) -> nn.Parameter:
    return nn.Parameter(nn.init.orthogonal_(torch.empty(inputs, outputs)))


@torch.no_grad()
def project(module: nn.Module) -> None:
    """Scale each unit's incoming weights to norm 1, and each normalisation's parameters to a joint norm of √width."""
    for part in module.modules():
        match part:
            case BatchNorm() | RMSNorm():
                squares = sum(each.square().mean(-1, keepdim=True) for each in part.parameters())
                for parameter in part.parameters():
                    parameter.mul_((squares + 1e-16) ** -0.5)
            case NormalisedLayer() | FlashNetwork():
                for name, weight in part.named_parameters(recurse=False):
                    if name != "bias":
                        weight.mul_((weight.square().sum(-2, keepdim=True) + 1e-16).rsqrt())


class FlashActor(SquashedGaussian):
    """Its log standard deviation is squashed into [-10, 2], and not clipped."""

    def bound(self, log_std: Tensor) -> Tensor:
        return -10 + 6 * (1 + log_std.tanh())


class FlashTemperature(Temperature):
    """Its loss is α · (entropy − target)."""

    def gradient(self, excess_entropy: Tensor) -> Tensor:
        return self.log_alpha.detach().exp() * excess_entropy


class RewardScale(nn.Module):
    """The divisor that gives discounted returns a deviation of at most 1, and keeps them within the atoms."""

    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.moments = Normaliser(1)
        self.register_buffer("largest", torch.zeros(()))

    def forward(self) -> Tensor:
        return (self.moments.variance[0] + 1e-8).sqrt().float().maximum(self.largest / MAX_VALUE)

    def observe(self, returns: Tensor, valid: Tensor) -> None:
        """Count the `valid` ones among each environment's discounted return so far."""
        self.moments.observe(returns[:, None], valid)
        self.largest.copy_(self.largest.maximum(replicas.largest(torch.where(valid, returns.abs(), 0).amax())))


def onto_atoms(values: Tensor, probabilities: Tensor) -> Tensor:
    """Share each value's probability between the two atoms beside it, in proportion to nearness: [B, atoms]."""
    intervals = values.shape[1] - 1
    # A NaN must reach the loss, which reports it, and must not become an index.
    position = (values.clamp(-MAX_VALUE, MAX_VALUE) + MAX_VALUE) * (intervals / (2 * MAX_VALUE))
    below = position.long().clamp(0, intervals - 1)
    upper = probabilities * (position - below)
    return torch.zeros_like(upper).scatter_add_(1, below, probabilities - upper).scatter_add_(1, below + 1, upper)


class FlashSAC(SoftActorCritic):
    """Each update trains the actor and temperature if it is their turn, then the critics, and then the targets.

    An environment's memory holds its noise, the steps for which that is still held, and its discounted return.
    """

    network_kinds = ("layers", "flash")
    fixed = ("critics", "initial_alpha", "atoms")
    atoms: Tensor
    hold_cdf: Tensor

    def __init__(
        self,
        problem: Problem,
        networks: Networks,
        lr: LearningRate = 3e-4,
        final_lr_ratio: Fraction = 0.5,
        gamma: Fraction = 0.99,
        tau: Rate = 0.01,
        batch_size: Count = 512,
        alpha: Literal["auto"] | Amount = "auto",
        initial_alpha: Positive = 0.01,
        target_std: Positive = 0.15,
        actor_delay: Count = 2,
        critics: Members = 2,
        atoms: Annotated[int, Interval(ge=2, le=10_000)] = 101,
        project_weights: bool = True,
        max_noise_hold: Annotated[int, Interval(ge=1, le=10_000)] = 16,
        max_noise_seconds: Positive | None = None,
    ) -> None:
        super().__init__(problem, networks)
        rate: Scheduled = lr
        if not isinstance(lr, Sequence):
            rate = [COSINE, (0, lr), (problem.total_steps, lr * final_lr_ratio)]
        self.actor_lr = self.critic_lr = Schedule(rate)
        self.gamma, self.tau, self.batch_size, self.actor_delay = gamma, tau, batch_size, actor_delay
        self.project_weights = project_weights

        observations, actions = problem.observation_size, problem.action_size
        self.actor = FlashActor(problem.actor_network(networks.actor, 2 * actions))
        members = [networks.critic(observations + actions, atoms) for _ in range(critics)]
        self.critics = stack(members) if type(members[0]) is FlashNetwork else ensemble(members)
        self._project(self)
        self.targets = frozen_copy(self.critics)
        target_entropy = 0.5 * actions * math.log(2 * math.pi * math.e * target_std**2)
        self.alpha = FlashTemperature(alpha, initial_alpha, rate, target_entropy)
        self.actor_adam, self.critic_adam = Adam(trainable(self.actor)), Adam(trainable(self.critics))

        self.reward_scale = RewardScale()
        self.register_buffer("atoms", torch.linspace(-MAX_VALUE, MAX_VALUE, atoms), persistent=False)
        if max_noise_seconds is not None:
            fitting = int(max_noise_seconds / problem.control_period + 1e-6) if problem.control_period else 1
            max_noise_hold = max(1, min(max_noise_hold, fitting))
        odds = [length**-2 for length in range(1, max_noise_hold + 1)]
        self.register_buffer("hold_cdf", torch.tensor([0, *accumulate(odds[:-1])]) / sum(odds), persistent=False)
        self.layout = self.layout._replace(memory_size=actions + 2)

    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        """Keep each environment's noise for k steps, where k is drawn with odds of 1 / k²."""
        noise, steps_left = memory[:, :-2], memory[:, -2:-1]
        length = (torch.rand(steps_left.shape, device=obs.device) >= self.hold_cdf).sum(1, keepdim=True)
        noise.copy_(torch.where(steps_left > 0, noise, torch.randn(noise.shape, device=obs.device)))
        steps_left.copy_(torch.where(steps_left > 0, steps_left, length) - 1)
        return self.actor.squash(self.actor.body(obs), noise)[0]

    def observe(self, reward: Tensor, valid: Tensor, memory: Tensor) -> None:
        returns = memory[:, -1]
        returns.copy_(torch.where(valid, self.gamma * returns + reward, 0))
        self.reward_scale.observe(returns, valid)

    def update(self, batch: Batch, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        logged = self._update_actor(batch, step) if actor_turn else {}
        logged |= self._update_critics(batch, step)
        polyak(self.targets, self.critics, self.tau)
        return logged

    def _update_actor(self, batch: Batch, step: Tensor) -> dict[str, Tensor]:
        # The next observations join the batch, so that the running statistics suit them too.
        outputs = self.actor.body(torch.cat([batch.obs, batch.next_obs]))
        action, log_prob = self.actor.squash(outputs[: len(batch.obs)])
        with mode(self.critics, training=False):
            q = self._mean(self.critics(torch.cat([batch.obs, action], -1)).softmax(-1))
        logged = self.step_actor(q.amin(0), log_prob, self.alpha(step), step)
        self._project(self.actor)
        return logged

    def _update_critics(self, batch: Batch, step: Tensor) -> dict[str, Tensor]:
        alpha, scale, size = self.alpha(step), self.reward_scale(), len(batch.obs)
        with torch.no_grad():
            with mode(self.actor, training=False):
                next_action, next_log_prob = self.actor.sample(batch.next_obs)
            # Targets and critics see the same rows, and both normalise them by the statistics of the batch.
            both = torch.cat([torch.cat([batch.obs, batch.action], -1), torch.cat([batch.next_obs, next_action], -1)])
            following = self._lowest(_logits(self.targets, both, slice(size, None)).softmax(-1))
            offset = batch.reward / scale - batch.discount * alpha * next_log_prob
            target = onto_atoms(offset[:, None] + batch.discount[:, None] * self.atoms, following)
        log_probabilities = _logits(self.critics, both, slice(size)).log_softmax(-1)
        loss = -(batch.weight * (target * log_probabilities).sum(-1)).mean()
        self.critic_adam.minimise(loss, self.critics, self.critic_lr(step))
        self._project(self.critics)
        q = self._mean(log_probabilities.detach().exp())
        error = (q - self._mean(target)).abs().mean(0)
        return {"critic_loss": loss, "alpha": alpha, "mean_q": scale * q.mean(), "td_error": error}

    def _mean(self, probabilities: Tensor) -> Tensor:
        return (probabilities * self.atoms).sum(-1)

    def _lowest(self, probabilities: Tensor) -> Tensor:
        """For each row, the whole distribution of the critic whose mean is lowest."""
        means = self._mean(probabilities)[..., None]
        lowest, lowest_mean = probabilities[0], means[0]
        for other, mean in zip(probabilities[1:], means[1:], strict=True):
            lowest, lowest_mean = torch.where(mean < lowest_mean, other, lowest), mean.minimum(lowest_mean)
        return lowest

    def _project(self, module: nn.Module) -> None:
        if self.project_weights:
            project(module)


def _logits(critics: nn.Module, inputs: Tensor, rows: slice) -> Tensor:
    return critics(inputs, rows) if isinstance(critics, FlashNetwork) else critics(inputs)[:, rows]
