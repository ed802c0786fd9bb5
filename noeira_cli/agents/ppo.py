"""Proximal Policy Optimization (Schulman et al., 2017), with PufferLib's additions under its names."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import Agent, Problem, Recurrent
from noeira_cli.agents.batch_sizes import minibatch_sizes, rollout_sizes
from noeira_cli.networks.actor_critic import ActorCritic
from noeira_cli.networks.factory import Networks
from noeira_cli.networks.heads import Categorical, Gaussian
from noeira_cli.networks.muon import Muon
from noeira_cli.networks.norms import Normaliser, Unchanged
from noeira_cli.networks.optim import Adam, clip_norm, trainable
from noeira_cli.networks.schedule import Schedule
from noeira_cli.ranges import Amount, Beta, Count, Fraction, LearningRate, NonNegative, Positive
from noeira_cli.replay.minibatches import Chunk, Sampling


class Likeliest(Recurrent):
    """The network and the distribution that reads it. Called, it gives the likeliest action."""

    def __init__(self, network: ActorCritic, distribution: Gaussian | Categorical, memory_size: int) -> None:
        super().__init__()
        self.network, self.distribution, self.memory_size = network, distribution, memory_size

    def forward(self, obs: Tensor, memory: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
        features, memory = self.network.features(obs[:, None], memory)
        outputs = self.network.actor(features)
        return self.distribution.sample(outputs) if explore else self.distribution.mode(outputs), memory


class PPO(Agent):
    """`Minibatches` computes the advantages and draws the data, as `sampling` asks."""

    actions, replay_kind = ("continuous", "discrete"), "rollouts"
    fixed = (
        "batch_size",
        "bptt_horizon",
        "optimizer",
        "use_rnn",
        "rnn_size",
        "shared_encoder",
        "normalize_reward",
        "initial_log_std",
    )
    metrics = (
        "policy_loss",
        "critic_loss",
        "entropy",
        "approx_kl",
        "clip_fraction",
        "explained_variance",
        "learning_rate",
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
        adam_beta1: Beta = 0.9,
        adam_beta2: Beta = 0.999,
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
        copies, memory_size = self.layout.copies, 2 * rnn_size * use_rnn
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
        network = ActorCritic(problem.observation_size, distribution.inputs, networks, shared_encoder, lstm_size)
        self.policy = Likeliest(network, distribution, memory_size)
        self.reward_normaliser = Normaliser(1, centre=False) if normalize_reward else Unchanged()
        """It is shown the running discounted returns, and scales the rewards."""
        if optimizer == "muon":
            self.optimiser: Muon | Adam = Muon(self.policy, adam_beta1)
        else:
            self.optimiser = Adam(trainable(self.policy), (adam_beta1, adam_beta2), adam_eps)

    def greedy(self) -> nn.Module:
        return self.policy

    def workloads(self) -> dict[str, int]:
        sampling = self.sampling
        return {"agent.max_minibatch_size": sampling.pieces * sampling.piece // sampling.chunks}

    def act(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A sampled action, its log-probability, the observation's value, and the next memory."""
        network, distribution = self.policy.network, self.policy.distribution
        features, memory = network.features(obs[:, None], memory)
        outputs = network.actor(features)
        action = distribution.sample(outputs)
        return action, distribution.score(outputs, action)[0], network.critic(features)[:, 0], memory

    def value(self, obs: Tensor, memory: Tensor) -> Tensor:
        """For bootstrapping: the memory does not move on."""
        return self.policy.network.critic(self.policy.network.features(obs[:, None], memory)[0])[:, 0]

    def progress(self, step: Tensor) -> Tensor:
        """The share of the run's rollouts that came before the one that ends at `step`."""
        return ((step // (self.layout.span * self.problem.stride) - 1) / self.rollouts).clamp(0, 1)

    def loss(self, chunk: Chunk, step: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor, Tensor]:
        """The chunk's part of the minibatch's loss and metrics, and its new ratios and values."""
        network, shape = self.policy.network, chunk.share.shape
        features, _ = network.features(chunk.obs, chunk.memory, chunk.done)
        log_prob, entropy = self.policy.distribution.score(network.actor(features), chunk.action.flatten(0, 1))
        value = network.critic(features).view(shape).float()

        log_ratio = torch.where(chunk.share > 0, log_prob.view(shape) - chunk.log_prob, 0)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip_coef, 1 + self.clip_coef)
        error = (value - chunk.target).square()
        if self.vf_clip_coef is not None:
            held = chunk.value + (value - chunk.value).clamp(-self.vf_clip_coef, self.vf_clip_coef)
            error = error.maximum((held - chunk.target).square())
        terms = {
            "policy_loss": -torch.minimum(ratio * chunk.advantage, clipped * chunk.advantage),
            "critic_loss": 0.5 * error,
            "entropy": entropy.view(shape),
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": clipped != ratio,
        }
        means = {name: (chunk.share * term).sum() for name, term in terms.items()}
        loss = (
            means["policy_loss"] + self.vf_coef * means["critic_loss"] - self.ent_coef(step).float() * means["entropy"]
        )
        return loss, means, ratio.detach(), value.detach()

    def descend(self, gradients: Sequence[Tensor], step: Tensor) -> dict[str, Tensor]:
        """One step of the optimiser, for a whole minibatch's gradients."""
        cosine = (1 + torch.cos(math.pi * self.progress(step))) / 2
        lr = self.lr(step) * (self.min_lr_ratio + (1 - self.min_lr_ratio) * cosine)
        self.optimiser.step(trainable(self.policy), clip_norm(gradients, self.max_grad_norm), lr)
        return {"learning_rate": lr}
