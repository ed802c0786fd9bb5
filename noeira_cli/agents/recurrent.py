"""An off-policy agent's memory: an LSTM before its other networks, trained on windows of steps with a burn-in.

As in R2D2 (Kapturowski et al., 2019), but each window starts from a state of zero, and none is stored.
"""

from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn

from noeira_cli.agents.base import Problem, Recurrent
from noeira_cli.errors import UsageError
from noeira_cli.networks.cnn import CNN
from noeira_cli.networks.factory import BinWriter, Step
from noeira_cli.networks.heads import LSTM
from noeira_cli.replay.base import Layout
from noeira_cli.replay.uniform import Batch
from noeira_cli.replay.windows import Windows

Horizon = Annotated[int, Interval(ge=1, le=1000)]
BurnIn = Annotated[int, Interval(ge=0, le=1000)]
FIXED = ("use_rnn", "rnn_size")
"""The settings that shape its state."""


class RecurrentEncoder(nn.Module):
    """Adds the LSTM's output to an observation, before the columns that only critics see, which it does not read.

    Images pass through `cnn` first. The other networks take its `outputs` features in place of an observation.
    """

    def __init__(self, problem: Problem, cnn: CNN | None, size: int, horizon: int, burn_in: int) -> None:
        super().__init__()
        self.cnn, self.size, self.horizon, self.burn_in = cnn, size, horizon, burn_in
        width = problem.observation_size if cnn is None else cnn.outputs(problem.observation_size)
        self.seen = width - (problem.observation_size - problem.actor_observation_size)
        self.lstm, self.outputs = LSTM(self.seen, size), width + size

    def layout(self, plain: Layout, batch_size: int) -> Layout:
        """What its agent needs stored and sampled."""
        if batch_size % self.horizon:
            raise UsageError(
                f"agent.batch_size ({batch_size:,}) counts steps, so it must be a multiple of agent.bptt_horizon "
                f"({self.horizon:,}). Change either."
            )
        return plain._replace(memory_size=2 * self.size, window=self.burn_in + self.horizon, segment=self.horizon)

    def forward(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step. Returns the features and the next memory."""
        features, memories = self._unroll(obs[:, None], memory)
        return features, memories[:, 0]

    def advance(self, obs: Tensor, memory: Tensor) -> Tensor:
        """Take one step, and write the next memory in place. Returns the features."""
        features, following = self(obs, memory)
        memory.copy_(following)
        return features

    def _unroll(self, obs: Tensor, memory: Tensor, starts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[B, T, O] -> features, [B × T, outputs], and the memory after each step, [B, T, 2 × size]."""
        x = obs.flatten(0, 1) if self.cnn is None else self.cnn(obs.flatten(0, 1))
        memories = []
        for index, gates in enumerate(self.lstm.from_input(x[:, : self.seen]).unflatten(0, obs.shape[:2]).unbind(1)):
            memory = memory if starts is None else memory.masked_fill(starts[:, index, None], 0)
            memories.append(memory := torch.cat(self.lstm.cell(gates, *memory.chunk(2, dim=1)), dim=1))
        stacked = torch.stack(memories, dim=1)
        parts = x[:, : self.seen], stacked[..., : self.size].flatten(0, 1), x[:, self.seen :]
        return torch.cat([part for part in parts if part.shape[1]], dim=1), stacked

    def encode(self, windows: Windows) -> Batch:
        """Return the steps after the burn-in as plain transitions, with features for observations."""
        obs, starts, first, end = windows.obs, windows.starts, self.burn_in, self.burn_in + self.horizon
        memory = obs.new_zeros(len(obs), 2 * self.size)
        if first:
            with torch.no_grad():
                memory = self._unroll(obs[:, :first], memory, starts[:, :first])[1][:, -1]
        features, memories = self._unroll(obs[:, first:end], memory, starts[:, first:end])
        batch = Batch(*(field[:, first:end].flatten(0, 1) for field in windows[:-1]))
        with torch.no_grad():
            # `next_obs` follows the last step that its transition spans, which is fewer than n where an episode ends.
            before_next, ended = memories, torch.zeros_like(starts[:, first:end])
            if beyond := obs.shape[1] - end:
                memories = torch.cat([memories, self._unroll(obs[:, end:], memories[:, -1], starts[:, end:])[1]], dim=1)
            for ahead in range(1, beyond + 1):
                ended = ended | starts[:, first + ahead : end + ahead]
                before_next = torch.where(ended[..., None], before_next, memories[:, ahead : ahead + self.horizon])
            next_features, _ = self(batch.next_obs, before_next.flatten(0, 1))
        return batch._replace(obs=features, next_obs=next_features)


class EncodedPolicy(Recurrent):
    """A `head` that acts on the encoder's features."""

    def __init__(self, encoder: RecurrentEncoder, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head, self.memory_size = encoder, head, 2 * encoder.size

    def forward(self, obs: Tensor, memory: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
        features, memory = self.encoder(obs, memory)
        return self.head(features), memory

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        lstm = writer.steps_of(self.encoder.lstm, "lstm")
        return [{"op": "keep"}, *lstm, {"op": "prepend_kept"}, *writer.steps_of(self.head, name)]
