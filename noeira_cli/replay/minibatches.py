"""Turns a rollout into minibatches: advantages, the order of the draws, and the chunks that fit in memory."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from noeira_cli.networks import replicas
from noeira_cli.networks.heads import gumbel
from noeira_cli.replay.advantage import trace_back
from noeira_cli.replay.rollout import Rollout


@dataclass(frozen=True)
class Sampling:
    """How an agent wants its rollouts served. A piece is `piece` consecutive steps, drawn as one."""

    piece: int
    pieces: int
    """In a minibatch."""
    chunks: int
    """The equal parts in which a minibatch goes through the network."""
    epochs: int
    gamma: float
    gae_lambda: float
    rho_clip: float | None
    c_clip: float | None
    prio_alpha: float
    prio_beta0: float

    @property
    def refreshed(self) -> bool:
        """Whether values and advantages follow the network as it learns. If not, this is textbook PPO."""
        return self.prio_alpha > 0 or self.rho_clip is not None or self.c_clip is not None


class Chunk(NamedTuple):
    """Part of a minibatch. `memory` is [pieces, M], and the other fields are [pieces, piece, ...]."""

    obs: Tensor
    memory: Tensor
    action: Tensor
    log_prob: Tensor
    done: Tensor
    value: Tensor
    target: Tensor
    advantage: Tensor
    """Standardised over the whole minibatch, and weighted."""
    share: Tensor
    """Of the whole minibatch's loss. It is 0 for a step that is not valid."""


class Minibatches(nn.Module):
    """Its buffers are scratch space, which `begin` fills anew for each rollout."""

    value: Tensor
    ratio: Tensor
    advantage: Tensor
    order: Tensor
    cursor: Tensor
    drawn: Tensor
    scores: Tensor
    part: Tensor
    fetched: Tensor

    def __init__(self, rollout: Rollout, sampling: Sampling) -> None:
        super().__init__()
        self.rollout, self.sampling, layout = rollout, sampling, rollout.layout
        self.count = layout.copies * layout.span // sampling.piece
        sizes = dict.fromkeys(("value", "ratio", "advantage"), (layout.copies, layout.span))
        buffers = {name: torch.zeros(size) for name, size in sizes.items()}
        buffers["scores"] = torch.zeros(sampling.pieces, sampling.piece, 4)  # the last four fields of a Chunk
        lengths = {"order": self.count, "cursor": 1, "drawn": sampling.pieces, "part": 1}
        buffers |= {name: torch.zeros(length, dtype=torch.int64) for name, length in lengths.items()}
        if layout.offload:
            buffers["fetched"] = torch.zeros(
                sampling.pieces // sampling.chunks, sampling.piece, layout.observation_size
            )
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def begin(self) -> Tensor:
        """Take up a full rollout. Returns the share of the returns' variance that its values explain."""
        record = self.rollout.fields(self.rollout.records)
        self.value.copy_(record.value)
        self.ratio.fill_(1)
        self.part.zero_()
        self._estimate()
        unexplained, whole = (_moments(x, record.valid)[2] for x in (self.advantage, self.advantage + self.value))
        return torch.where(whole > 0, 1 - unexplained / whole, 0)

    def shuffle(self) -> None:
        """Start an epoch, in which each piece is drawn once."""
        torch.randperm(self.count, device=self.order.device, out=self.order)
        self.cursor.zero_()

    def draw(self, progress: Tensor) -> None:
        """Choose the next minibatch. `progress` is the share of the run that is behind."""
        sampling, weight = self.sampling, progress.new_ones((), dtype=torch.float32)
        if sampling.refreshed:
            self._estimate()
        if sampling.prio_alpha > 0:
            priority = (self._pieces(self.advantage).abs().sum(1) ** sampling.prio_alpha).nan_to_num(0, 0, 0)
            chance = (priority + 1e-6) / (priority.sum() + 1e-6)
            drawn = (chance.log() + gumbel(chance)).topk(sampling.pieces).indices  # without replacement
            beta = sampling.prio_beta0 + (1 - sampling.prio_beta0) * sampling.prio_alpha * progress
            weight = (self.count * chance[drawn, None]) ** -beta.float()
        else:
            drawn = self.order[(self.cursor + torch.arange(sampling.pieces, device=progress.device)) % self.count]
            self.cursor += sampling.pieces
        value, advantage = self._pieces(self.value)[drawn], self._pieces(self.advantage)[drawn]
        valid = self._pieces(self.rollout.records)[drawn, :, -1]
        count, mean, variance = _moments(advantage, valid)
        standard = weight * (advantage - mean) / (variance.sqrt() + 1e-8)
        self.scores.copy_(torch.stack([value, advantage + value, standard, valid * replicas.count() / count], dim=2))
        self.drawn.copy_(drawn)

    def fetch(self) -> None:
        """Bring the next chunk's observations from the host. It waits for the device."""
        self.fetched.copy_(self._pieces(self.rollout.obs)[self._current(self.drawn).cpu()])

    def chunk(self) -> Chunk:
        """The next part of the drawn minibatch."""
        rollout, drawn = self.rollout, self._current(self.drawn)
        obs = self.fetched if rollout.layout.offload else self._pieces(rollout.obs)[drawn]
        memory = obs.new_zeros(len(obs), 0)
        if rollout.layout.memory_size:
            per_copy = rollout.layout.span // self.sampling.piece
            memory = rollout.memories[drawn // per_copy, drawn % per_copy]
        record = rollout.fields(self._pieces(rollout.records)[drawn])
        return Chunk(
            obs, memory, record.action, record.log_prob, record.done > 0, *self._current(self.scores).unbind(2)
        )

    def finish_chunk(self, ratio: Tensor, value: Tensor) -> None:
        """Hear what the network now makes of the chunk."""
        if self.sampling.refreshed:
            drawn = self._current(self.drawn)
            self._pieces(self.ratio)[drawn], self._pieces(self.value)[drawn] = ratio, value
        if self.sampling.chunks > 1:
            self.part.copy_((self.part + 1) % self.sampling.chunks)

    def _estimate(self) -> None:
        sampling, record = self.sampling, self.rollout.fields(self.rollout.records)
        # Within an episode, the next step's value is newer than the one recorded with this step.
        follows = (record.done[:, :-1] == 0) & (record.valid[:, 1:] > 0)
        inner = torch.where(follows, self.value[:, 1:], record.next_value[:, :-1])
        next_value = torch.cat([inner, record.next_value[:, -1:]], dim=1)
        errors = record.valid * (record.reward + sampling.gamma * next_value - self.value)
        decays = (1 - record.done) * (sampling.gamma * sampling.gae_lambda)
        if sampling.rho_clip is not None:
            errors = errors * self.ratio.clamp(max=sampling.rho_clip)
        if sampling.c_clip is not None:
            decays = decays * self.ratio.clamp(max=sampling.c_clip)
        self.advantage.copy_(trace_back(errors, decays))

    def _pieces(self, tensor: Tensor) -> Tensor:
        return tensor.view(self.count, self.sampling.piece, *tensor.shape[2:])

    def _current(self, tensor: Tensor) -> Tensor:
        return tensor if self.sampling.chunks == 1 else tensor.unflatten(0, (self.sampling.chunks, -1))[self.part][0]


def _moments(x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of every replica's valid entries: the count, at least 1, the mean and the sample variance."""
    count, total = replicas.total([valid.sum(), (x * valid).sum()])
    count = count.clamp(min=1)
    (squares,) = replicas.total([((x - total / count).square() * valid).sum()])
    return count, total / count, squares / (count - 1).clamp(min=1)
