"""The steps that an on-policy agent has collected since its last update, and the minibatches that they are cut into."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from noeira_cli.replay.base import ExperienceStore, Layout
from noeira_cli.settings import Count


class Record(NamedTuple):
    """What is stored of a step, besides its observation. Where `valid` is 0, every field but `done` is 0."""

    action: Tensor
    log_prob: Tensor
    value: Tensor
    reward: Tensor
    next_value: Tensor
    """The value of the true next observation, or 0 after a termination."""
    done: Tensor
    valid: Tensor


class Rollout(ExperienceStore):
    """Stores the steps of each environment, or each agent, in order: [copies, span, ...].

    With images, `obs` holds only the masks and frames, as bytes where they fit, and `vectors` the other columns.
    With `offload`, `obs` is on the host, and `latest` holds the newest until `unload` moves it.
    `capacity` is accepted so that one command line can serve every agent. It has no effect.
    """

    kind, sized_by = "rollouts", "agent.batch_size or agent.bptt_horizon"
    obs: Tensor
    vectors: Tensor
    latest: Tensor
    records: Tensor
    memories: Tensor

    def __init__(self, layout: Layout, capacity: Count | None = None) -> None:
        super().__init__()
        self.layout = layout
        self._widths = [layout.action_size, *[1] * (len(Record._fields) - 1)]
        size = layout.copies, layout.span
        self.register_buffer("records", torch.zeros(*size, sum(self._widths)), persistent=False)
        # The recurrent state at the start of each segment. Other steps write theirs to one spare slot.
        memories = torch.zeros(layout.copies, layout.span // layout.segment + 1, layout.memory_size)
        self.register_buffer("memories", memories, persistent=False)
        width, dtype = layout.observation_size, torch.float32
        if layout.observations.images:
            width, dtype = layout.observations.prefix_size, layout.observations.frame_dtype
        self.register_buffer("vectors", torch.zeros(*size, layout.observation_size - width), persistent=False)
        if layout.offload:
            self.obs = torch.zeros(*size, width, dtype=dtype, device="meta" if memories.is_meta else "cpu")
            self.register_buffer("latest", torch.zeros(layout.copies, width, dtype=dtype), persistent=False)
        else:
            self.register_buffer("obs", torch.zeros(*size, width, dtype=dtype), persistent=False)

    def add(self, column: Tensor, obs: Tensor, memory: Tensor, record: Record) -> None:
        """Store one step of every copy at `column`, a [1] tensor. `memory` is the state from before the step."""
        valid = record.valid[:, None]
        fields = [field.reshape(len(obs), -1).float() for field in record]
        kept = torch.where(valid, torch.cat(fields[:-2], dim=1), 0)
        self.records[:, column] = torch.cat([kept, *fields[-2:]], dim=1)[:, None]
        obs, vectors = torch.where(valid, obs, 0).split([self.obs.shape[2], self.vectors.shape[2]], dim=1)
        if self.layout.offload:
            self.latest.copy_(obs)
        else:
            self.obs[:, column] = obs.to(self.obs.dtype)[:, None]
        if vectors.shape[1]:
            self.vectors[:, column] = vectors[:, None]
        if self.layout.memory_size:
            segment, spare = self.layout.segment, self.memories.shape[1] - 1
            self.memories[:, torch.where(column % segment == 0, column // segment, spare)] = memory[:, None]

    def unload(self, column: int) -> None:
        """Move the newest observations to the host."""
        self.obs[:, column] = self.latest.cpu()

    def fields(self, records: Tensor) -> Record:
        """Split packed records into a `Record` of views."""
        action, *rest = records.split(self._widths, dim=-1)
        return Record(action, *(field[..., 0] for field in rest))

    def saved_tensors(self) -> list[Tensor]:
        return [self.obs, self.records, self.memories, *([self.vectors] if self.vectors.numel() else [])]

    def clear(self) -> None:
        for tensor in self.saved_tensors():
            tensor.zero_()
        self.fields(self.records).done.fill_(1)


@dataclass(frozen=True)
class Sampling:
    """How a rollout is sampled into minibatches. A piece is `piece` consecutive steps, which are drawn together."""

    piece: int
    pieces: int
    """The number of pieces in a minibatch."""
    chunks: int
    """The number of equal parts in which a minibatch goes through the network."""
    epochs: int
    gamma: float
    gae_lambda: float
    rho_clip: float | None
    c_clip: float | None
    prio_alpha: float
    prio_beta0: float

    @property
    def refreshed(self) -> bool:
        """Whether values and advantages are recomputed for each minibatch. If not, this is textbook PPO."""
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
    """Each step's weight in the whole minibatch's loss. It is 0 for a step that is not valid."""


class Minibatches(nn.Module):
    """Draws minibatches from a rollout. Its buffers are scratch space, which `begin` refills for each rollout."""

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
        buffers["scores"] = torch.zeros(sampling.pieces, sampling.piece, 4)
        lengths = {"order": self.count, "cursor": 1, "drawn": sampling.pieces, "part": 1}
        buffers |= {name: torch.zeros(length, dtype=torch.int64) for name, length in lengths.items()}
        if layout.offload:
            chunk_pieces = sampling.pieces // sampling.chunks
            buffers["fetched"] = torch.zeros(
                chunk_pieces, sampling.piece, rollout.obs.shape[2], dtype=rollout.obs.dtype
            )
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def begin(self) -> None:
        """Start on a full rollout, with the values that it recorded and ratios of 1."""
        self.value.copy_(self.rollout.fields(self.rollout.records).value)
        self.ratio.fill_(1)
        self.part.zero_()

    def shuffle(self) -> None:
        """Start an epoch, in which each piece is drawn once."""
        torch.randperm(self.count, device=self.order.device, out=self.order)
        self.cursor.zero_()

    def next_shuffled(self) -> Tensor:
        """The indices of the epoch's next minibatch of pieces."""
        drawn = self.order[(self.cursor + torch.arange(self.sampling.pieces, device=self.order.device)) % self.count]
        self.cursor += self.sampling.pieces
        return drawn

    def select(self, drawn: Tensor, targets: list[Tensor]) -> None:
        """Make the pieces at `drawn` the current minibatch. `targets` are the last four fields of its chunks."""
        self.scores.copy_(torch.stack(targets, dim=2))
        self.drawn.copy_(drawn)

    def fetch(self) -> None:
        """Bring the next chunk's observations from the host. It waits for the device."""
        self.fetched.copy_(self.in_pieces(self.rollout.obs)[self._current(self.drawn).cpu()])

    def chunk(self) -> Chunk:
        """Return the current chunk of the drawn minibatch."""
        rollout, drawn = self.rollout, self._current(self.drawn)
        obs = (self.fetched if rollout.layout.offload else self.in_pieces(rollout.obs)[drawn]).float()
        if rollout.vectors.numel():
            obs = torch.cat([obs, self.in_pieces(rollout.vectors)[drawn]], dim=2)
        memory = obs.new_zeros(len(obs), 0)
        if rollout.layout.memory_size:
            per_copy = rollout.layout.span // self.sampling.piece
            memory = rollout.memories[drawn // per_copy, drawn % per_copy]
        record = rollout.fields(self.in_pieces(rollout.records)[drawn])
        targets = self._current(self.scores).unbind(2)
        return Chunk(obs, memory, record.action, record.log_prob, record.done > 0, *targets)

    def finish_chunk(self, ratio: Tensor, value: Tensor) -> None:
        """Store the new ratios and values for the chunk's rows, and move on to the next chunk."""
        if self.sampling.refreshed:
            drawn = self._current(self.drawn)
            self.in_pieces(self.ratio)[drawn], self.in_pieces(self.value)[drawn] = ratio, value
        if self.sampling.chunks > 1:
            self.part.copy_((self.part + 1) % self.sampling.chunks)

    def in_pieces(self, tensor: Tensor) -> Tensor:
        """View [copies, span, ...] as [pieces, steps of a piece, ...]."""
        return tensor.view(self.count, self.sampling.piece, *tensor.shape[2:])

    def _current(self, tensor: Tensor) -> Tensor:
        return tensor if self.sampling.chunks == 1 else tensor.unflatten(0, (self.sampling.chunks, -1))[self.part][0]
