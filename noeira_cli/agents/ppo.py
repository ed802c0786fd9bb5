"""Proximal Policy Optimization (Schulman et al., 2017), with PufferLib's additions under its names.

All of its maths is here, in the order of use: act, record a step, estimate advantages, weigh a minibatch,
compute the loss, and step the optimiser. `OnPolicyLearner` calls these, and `Minibatches` only moves rows.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from noeira_cli.agents.base import OnPolicyAgent, Problem, Recurrent
from noeira_cli.errors import UsageError
from noeira_cli.networks import replicas
from noeira_cli.networks.factory import BinWriter, Networks, Step
from noeira_cli.networks.heads import ActorCritic, Categorical, Gaussian, gumbel, without_illegal
from noeira_cli.networks.norms import Normaliser, Unchanged
from noeira_cli.networks.optim import Adam, Muon, clip_norm, trainable
from noeira_cli.replay.rollout import Chunk, Record, Sampling
from noeira_cli.settings import Amount, BelowOne, Count, Fraction, LearningRate, NonNegative, Positive
from noeira_cli.settings.schedule import Schedule

Size = int | Literal["auto"]
AUTO_MINIBATCHES = 8


class PPOPolicy(Recurrent):
    """The actor-critic network and its action distribution. Calling it returns the most likely action."""

    def __init__(
        self, network: ActorCritic, distribution: Gaussian | Categorical, memory_size: int, mask_size: int = 0
    ) -> None:
        super().__init__()
        self.network, self.distribution = network, distribution
        self.memory_size, self.mask_size = memory_size, mask_size

    def forward(self, obs: Tensor, memory: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
        features, memory = self.network.features(obs[:, None], memory)
        outputs = self.actor(features, obs)
        return self.distribution.sample(outputs) if explore else self.distribution.mode(outputs), memory

    def actor(self, features: Tensor, obs: Tensor) -> Tensor:
        """The distribution's parameters. If `obs`, [B, O], starts with a mask, illegal choices get no probability."""
        outputs = self.network.actor(features)
        return without_illegal(outputs, obs[:, : self.mask_size]) if self.mask_size else outputs

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        """The unused log std and value head are stored too, to keep PufferLib's order."""
        network, distribution = self.network, self.distribution
        if not isinstance(distribution, Categorical):
            writer.store("log_std", distribution.log_std)
        encoder, actor = writer.steps_of(network.encoder, "encoder"), writer.steps_of(network.actor, "actor")
        writer.steps_of(network.critic, "value")
        if network.lstm is not None:
            encoder += writer.steps_of(network.lstm, "lstm")
        if isinstance(distribution, Categorical):
            actor += writer.steps_of(distribution, name)
        return encoder + actor


class PPO(OnPolicyAgent):
    """Collects a rollout with the current policy, and then takes some epochs of clipped policy-gradient steps on it."""

    policy: PPOPolicy
    actions = ("continuous", "discrete")
    many_agents = privileged_critic = masks_actions = reads_images = True
    fixed = (
        *("batch_size", "bptt_horizon", "optimizer"),
        *("use_rnn", "rnn_size", "shared_encoder", "normalize_reward", "initial_log_std"),
    )
    metrics = (
        *("policy_loss", "critic_loss", "entropy"),
        *("approx_kl", "clip_fraction", "explained_variance", "learning_rate"),
    )
    rollouts: Tensor

    def __init__(
        self,
        problem: Problem,
        networks: Networks,
        batch_size: Count | Literal["auto"] = "auto",
        bptt_horizon: Count | Literal["auto"] = 64,
        minibatch_size: Count | Literal["auto"] = "auto",
        max_minibatch_size: Count = 32_768,
        update_epochs: Count = 10,
        gamma: Fraction = 0.99,
        gae_lambda: Fraction = 0.95,
        clip_coef: Positive = 0.2,
        vf_coef: NonNegative = 0.5,
        vf_clip_coef: Positive | None = None,
        ent_coef: Amount = 0.0,
        vtrace_rho_clip: NonNegative | None = None,
        vtrace_c_clip: NonNegative | None = None,
        prio_alpha: Fraction = 0.0,
        prio_beta0: Fraction = 0.2,
        optimizer: Literal["adam", "muon"] = "adam",
        learning_rate: LearningRate = 3e-4,
        anneal_lr: bool = True,
        min_lr_ratio: Fraction = 0.0,
        adam_beta1: BelowOne = 0.9,
        adam_beta2: BelowOne = 0.999,
        adam_eps: Positive = 1e-5,
        max_grad_norm: Positive = 0.5,
        use_rnn: bool = False,
        rnn_size: Count = 128,
        shared_encoder: bool = False,
        initial_log_std: float = 0.0,
        normalize_reward: bool = True,
        cpu_offload: bool = False,
    ) -> None:
        super().__init__(problem, networks)
        copies, memory_size = self.layout.copies, 2 * rnn_size if use_rnn else 0
        span, segment = rollout_sizes(copies, batch_size, bptt_horizon)
        self.layout = self.layout._replace(span=span, segment=segment, memory_size=memory_size, offload=cpu_offload)
        piece = segment if use_rnn or prio_alpha > 0 else 1
        pieces, chunks = minibatch_sizes(copies * span, piece, minibatch_size, max_minibatch_size)
        corrections = vtrace_rho_clip, vtrace_c_clip, prio_alpha, prio_beta0
        self.sampling = Sampling(piece, pieces, chunks, update_epochs, gamma, gae_lambda, *corrections)
        self.clip_coef, self.vf_coef, self.vf_clip_coef = clip_coef, vf_coef, vf_clip_coef
        self.lr, self.ent_coef, self.max_grad_norm = Schedule(learning_rate), Schedule(ent_coef), max_grad_norm
        self.min_lr_ratio = min_lr_ratio if anneal_lr and not isinstance(learning_rate, Sequence) else 1.0
        rollouts = max(1, problem.total_steps // (span * problem.stride))
        self.register_buffer("rollouts", torch.tensor(rollouts, dtype=torch.float64), persistent=False)

        choices = problem.choices
        distribution = Categorical(choices) if choices else Gaussian(problem.action_size, initial_log_std)
        lstm_size = rnn_size if use_rnn else None
        inputs, critic_only = problem.observation_size, problem.observation_size - problem.actor_observation_size
        network = ActorCritic(inputs, distribution.inputs, networks, shared_encoder, lstm_size, critic_only)
        self.policy = PPOPolicy(network, distribution, memory_size, problem.observations.mask_size)
        self.reward_normaliser = Normaliser(1, centre=False) if normalize_reward else Unchanged()
        if optimizer == "muon":
            self.optimiser: Muon | Adam = Muon(self.policy, adam_beta1)
        else:
            self.optimiser = Adam(trainable(self.policy), (adam_beta1, adam_beta2), adam_eps)

    def greedy(self) -> nn.Module:
        return self.policy

    def workloads(self) -> dict[str, int]:
        sampling = self.sampling
        return {"agent.max_minibatch_size": sampling.pieces * sampling.piece // sampling.chunks}

    # 1. Collect a rollout.

    def act(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        network, distribution = self.policy.network, self.policy.distribution
        features, memory = network.features(obs[:, None], memory)
        outputs = self.policy.actor(features, obs)
        action = distribution.sample(outputs)
        return action, distribution.score(outputs, action)[0], network.critic(features)[:, 0], memory

    def value(self, obs: Tensor, memory: Tensor) -> Tensor:
        return self.policy.network.critic(self.policy.network.features(obs[:, None], memory)[0])[:, 0]

    def scale_reward(self, reward: Tensor, returns: Tensor, done: Tensor, counted: Tensor | None) -> Tensor:
        discounted = self.sampling.gamma * returns + reward
        returns.copy_(discounted.masked_fill(done[:, None], 0))
        if counted is not None:
            self.reward_normaliser.observe(discounted, counted)
        return self.reward_normaliser(reward)

    # 2. Estimate its advantages.

    def advantages(self, record: Record, value: Tensor, ratio: Tensor) -> Tensor:
        sampling = self.sampling
        continues = pad((record.done[:, :-1] == 0) & (record.valid[:, 1:] > 0), (0, 1))
        # Where the next column does not continue the episode, add the recorded bootstrap value to the reward.
        reward = record.valid * (record.reward + sampling.gamma * record.next_value.masked_fill(continues, 0))
        shifted = pad(record.valid * value, (0, 1)), pad(reward, (1, 0)), pad(~continues, (1, 0)), pad(ratio, (0, 1))
        rates = sampling.gamma, sampling.gae_lambda, sampling.rho_clip, sampling.c_clip
        return compute_advantage(*shifted, *rates)[:, :-1]

    def explained_variance(self, advantage: Tensor, value: Tensor, valid: Tensor) -> Tensor:
        unexplained, whole = (_moments(x, valid)[2] for x in (advantage, advantage + value))
        return torch.where(whole > 0, 1 - unexplained / whole, 0)

    # 3. Draw a minibatch, in shuffled order or by priority, and set its targets.

    def progress(self, step: Tensor) -> Tensor:
        """Return the fraction of the run's rollouts that came before the one that ends at `step`."""
        return ((step // (self.layout.span * self.problem.stride) - 1) / self.rollouts).clamp(0, 1)

    def draw_by_priority(self, advantage: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        alpha, beta0 = self.sampling.prio_alpha, self.sampling.prio_beta0
        priority = (advantage.abs().sum(1) ** alpha).nan_to_num(0, 0, 0)
        probability = (priority + 1e-6) / (priority.sum() + 1e-6)
        drawn = (probability.log() + gumbel(probability)).topk(self.sampling.pieces).indices  # without replacement
        beta = beta0 + (1 - beta0) * alpha * self.progress(step)
        return drawn, (len(advantage) * probability[drawn, None]) ** -beta.float()

    def minibatch_targets(
        self, value: Tensor, advantage: Tensor, valid: Tensor, weight: Tensor | float
    ) -> list[Tensor]:
        count, mean, variance = _moments(advantage, valid)
        standardised = weight * (advantage - mean) / (variance.sqrt() + 1e-8)
        return [value, advantage + value, standardised, valid * replicas.count() / count]

    # 4. Compute the clipped loss, and step the optimiser.

    def loss(self, chunk: Chunk, step: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor, Tensor]:
        network, shape = self.policy.network, chunk.share.shape
        features, _ = network.features(chunk.obs, chunk.memory, chunk.done)
        outputs = self.policy.actor(features, chunk.obs.flatten(0, 1))
        log_prob, entropy = self.policy.distribution.score(outputs, chunk.action.flatten(0, 1))
        value = network.critic(features).view(shape).float()

        log_ratio = torch.where(chunk.share > 0, log_prob.view(shape) - chunk.log_prob, 0)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip_coef, 1 + self.clip_coef)
        error = (value - chunk.target).square()
        if self.vf_clip_coef is not None:
            clipped_value = chunk.value + (value - chunk.value).clamp(-self.vf_clip_coef, self.vf_clip_coef)
            error = error.maximum((clipped_value - chunk.target).square())
        terms = {
            "policy_loss": -torch.minimum(ratio * chunk.advantage, clipped * chunk.advantage),
            "critic_loss": 0.5 * error,
            "entropy": entropy.view(shape),
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": clipped != ratio,
        }
        means = {name: (chunk.share * term).sum() for name, term in terms.items()}
        bonus = self.ent_coef(step).float() * means["entropy"]
        loss = means["policy_loss"] + self.vf_coef * means["critic_loss"] - bonus
        return loss, means, ratio.detach(), value.detach()

    def descend(self, gradients: Sequence[Tensor], step: Tensor) -> dict[str, Tensor]:
        cosine = (1 + torch.cos(math.pi * self.progress(step))) / 2
        lr = self.lr(step) * (self.min_lr_ratio + (1 - self.min_lr_ratio) * cosine)
        self.optimiser.step(trainable(self.policy), clip_norm(gradients, self.max_grad_norm), lr)
        return {"learning_rate": lr}


def compute_advantage(
    values: Tensor,
    rewards: Tensor,
    dones: Tensor,
    ratios: Tensor | None = None,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    rho_clip: float | None = 1.0,
    c_clip: float | None = 1.0,
) -> Tensor:
    """Generalised advantage estimates with V-trace's corrections, for [segments, steps] in PufferLib's layout.

    Column t holds the value of observation t, and the reward and done flag that arrived with it. So
    the last column only bootstraps, and its advantage is 0. `ratios` are π/π_old for each column's action.
    Without them, and with clips of at least 1, this is plain GAE. A clip of None drops its correction.
    """
    ratios = torch.ones_like(values) if ratios is None else ratios
    if not values.dim() or any(part.shape != values.shape for part in (rewards, dones, ratios)):
        shapes = ", ".join(str(list(part.shape)) for part in (values, rewards, dones, ratios))
        raise UsageError(f"values, rewards, dones and ratios must share one shape, [segments, steps], not {shapes}.")
    not_done, ratios = (dones[..., 1:] == 0).to(values.dtype), ratios[..., :-1]
    errors = rewards[..., 1:] + not_done * values[..., 1:] * gamma - values[..., :-1]
    errors = errors if rho_clip is None else errors * ratios.clamp(max=rho_clip)
    decays = not_done if c_clip is None else not_done * ratios.clamp(max=c_clip)
    return pad(_discounted_sums(errors, decays * (gamma * gae_lambda)), (0, 1))


def _discounted_sums(errors: Tensor, decays: Tensor) -> Tensor:
    """Solves A[t] = errors[t] + decays[t] × A[t + 1] along the last axis, in log₂(steps) passes."""
    reach = 1
    while reach < errors.shape[-1]:
        errors = errors + decays * pad(errors[..., reach:], (0, reach))
        decays = decays * pad(decays[..., reach:], (0, reach))
        reach *= 2
    return errors


def _moments(x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and sample variance of the valid entries on all replicas. The count is at least 1."""
    count, total = replicas.total([valid.sum(), (x * valid).sum()])
    count = count.clamp(min=1)
    (squares,) = replicas.total([((x - total / count).square() * valid).sum()])
    return count, total / count, squares / (count - 1).clamp(min=1)


# Batch and minibatch sizes. They count the steps of one policy's agents.


def rollout_sizes(copies: int, batch_size: Size, horizon: Size) -> tuple[int, int]:
    """Return the length in steps of a rollout and of a segment, for each of the `copies` that act in parallel."""
    if batch_size == "auto":
        if horizon == "auto":
            raise UsageError("agent.batch_size and agent.bptt_horizon cannot both be auto. Give one of them a number.")
        return horizon, horizon
    each = copies * (1 if horizon == "auto" else horizon)
    if batch_size % each:
        factors = f"the {copies:,} environments or agents" + ("" if horizon == "auto" else " × agent.bptt_horizon")
        other = "" if horizon == "auto" else ", or agent.bptt_horizon=auto"
        raise UsageError(
            f"agent.batch_size ({batch_size:,}) must be a multiple of {factors} ({each:,}). "
            f"Use agent.batch_size={max(1, round(batch_size / each)) * each}{other}."
        )
    return batch_size // copies, batch_size // copies if horizon == "auto" else horizon


def minibatch_sizes(batch: int, piece: int, minibatch: Size, most: int) -> tuple[int, int]:
    """Return how many pieces of `piece` steps form a minibatch, and how many chunks of at most `most` steps."""
    if most < piece:
        raise UsageError(f"agent.max_minibatch_size ({most:,}) must be at least agent.bptt_horizon ({piece:,}).")
    if minibatch == "auto":
        pieces = max(1, batch // piece // AUTO_MINIBATCHES)
        chunks = -(-pieces // (most // piece))
        return pieces // chunks * chunks, chunks
    if minibatch > batch:
        raise UsageError(
            f"agent.minibatch_size ({minibatch:,}) must be at most the batch ({batch:,}). "
            "Lower it, make it auto, or raise agent.batch_size, agent.bptt_horizon or env.num_envs."
        )
    key, chunk = ("minibatch_size", minibatch) if minibatch <= most else ("max_minibatch_size", most)
    if chunk % piece:
        raise UsageError(
            f"agent.{key} ({chunk:,}) must be a multiple of agent.bptt_horizon ({piece:,}), because an LSTM "
            f"and priorities draw whole segments. Use {max(1, chunk // piece) * piece}."
        )
    if minibatch % chunk:
        raise UsageError(
            f"agent.minibatch_size ({minibatch:,}) is above agent.max_minibatch_size ({most:,}), "
            f"so it must be a multiple of it. Use {minibatch // most * most}."
        )
    return minibatch // piece, minibatch // chunk
