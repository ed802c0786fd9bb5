"""The on-policy network: action and value heads, alone or on a shared encoder with an optional LSTM."""

import torch
from torch import Tensor, nn

from noeira_cli.networks.factory import Network, Networks
from noeira_cli.networks.mlp import MLP

OWN_ENCODER_WIDTH = 128
"""The outputs asked of a user's own class when it serves as an encoder."""


class LSTM(nn.Module):
    """One layer. Its memory is the hidden state, then the cell state: [B, 2 × size]."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.from_input, self.from_hidden = MLP(inputs, 4 * size, ()), MLP(size, 4 * size, ())
        self.from_input.initialise_orthogonally(1.0)
        self.from_hidden.initialise_orthogonally(1.0)

    def forward(self, x: Tensor, memory: Tensor, done: Tensor | None) -> tuple[Tensor, Tensor]:
        """Runs along [B, T, inputs]. The memory is cleared after each step at which `done` is true."""
        hidden, cell = memory.chunk(2, dim=1)
        outputs = []
        for index, driven in enumerate(self.from_input(x.flatten(0, 1)).unflatten(0, x.shape[:2]).unbind(1)):
            admit, keep, new, show = (driven + self.from_hidden(hidden)).chunk(4, dim=1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
            hidden = show.sigmoid() * cell.tanh()
            outputs.append(hidden)
            if done is not None:
                hidden, cell = (part.masked_fill(done[:, index, None], 0) for part in (hidden, cell))
        return torch.stack(outputs, dim=1), torch.cat([hidden, cell], dim=1)


class ActorCritic(nn.Module):
    """`features` runs what the two heads share. `actor` and `critic` take its result."""

    def __init__(self, inputs: int, outputs: int, networks: Networks, shared: bool, lstm_size: int | None) -> None:
        super().__init__()
        self.encoder: nn.Module = nn.Identity()
        self.lstm: LSTM | None = None
        actor, critic = networks.actor, networks.critic
        if shared or lstm_size:
            self.encoder = _orthogonal(critic, inputs, OWN_ENCODER_WIDTH, 1.0)
            inputs = self.encoder.drop_head() if isinstance(self.encoder, MLP) else OWN_ENCODER_WIDTH
            actor = critic = _linear
        if lstm_size:
            self.lstm, inputs = LSTM(inputs, lstm_size), lstm_size
        self.actor, self.critic = _orthogonal(actor, inputs, outputs, 0.01), _orthogonal(critic, inputs, 1, 1.0)

    def features(self, obs: Tensor, memory: Tensor, done: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[B, T, O] -> [B × T, features], and the memory after the last step."""
        x = self.encoder(obs.flatten(0, 1))
        if self.lstm is None:
            return x, memory
        x, memory = self.lstm(x.unflatten(0, obs.shape[:2]), memory, done)
        return x.flatten(0, 1), memory


def _linear(inputs: int, outputs: int) -> nn.Module:
    return MLP(inputs, outputs, ())


def _orthogonal(network: Network, inputs: int, outputs: int, gain: float) -> nn.Module:
    module = network(inputs, outputs)
    if isinstance(module, MLP):
        module.initialise_orthogonally(gain)
    return module
