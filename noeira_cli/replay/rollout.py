"""The rollout buffer: the steps that an on-policy agent has collected since its last update."""

from typing import NamedTuple

import torch
from torch import Tensor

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
