"""The on-policy network: action and value heads, alone or on a shared encoder with an optional LSTM."""

import functools

import torch
from torch import Tensor, nn

from noeira_cli.networks.factory import Encoder, Network, Networks, OrthogonallyInitialisable, on_first_columns
from noeira_cli.networks.mlp import MLP

OWN_ENCODER_WIDTH = 128
"""The number of outputs that a user's network is built with when it serves as an encoder."""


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
        for index, x_gates in enumerate(self.from_input(x.flatten(0, 1)).unflatten(0, x.shape[:2]).unbind(1)):
            input_gate, forget_gate, candidate, output_gate = (x_gates + self.from_hidden(hidden)).chunk(4, dim=1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
            outputs.append(hidden)
            if done is not None:
                hidden, cell = (part.masked_fill(done[:, index, None], 0) for part in (hidden, cell))
        return torch.stack(outputs, dim=1), torch.cat([hidden, cell], dim=1)


class ActorCritic(nn.Module):
    """`features` runs the layers that actor and critic share. The heads `actor` and `critic` take its result.

    The last `critic_only` inputs reach only the critic: they bypass the encoder and the LSTM.
    """

    def __init__(
        self, inputs: int, outputs: int, networks: Networks, shared: bool, lstm_size: int | None, critic_only: int = 0
    ) -> None:
        super().__init__()
        self.cnn = networks.cnn
        if self.cnn is not None:
            self.cnn.initialise_orthogonally()
            inputs = self.cnn.outputs(inputs)
        self.encoder: nn.Module = nn.Identity()
        self.lstm: LSTM | None = None
        self.actor_inputs = width = inputs - critic_only
        actor, critic = networks.actor, networks.critic
        if shared or lstm_size:
            self.encoder = _orthogonal(critic, 1.0, width, OWN_ENCODER_WIDTH)
            width = self.encoder.drop_head() if isinstance(self.encoder, Encoder) else OWN_ENCODER_WIDTH
            actor, critic = _linear, critic if critic_only else _linear
        if lstm_size:
            self.lstm, width = LSTM(width, lstm_size), lstm_size
        self.actor = on_first_columns(functools.partial(_orthogonal, actor, 0.01), width, width + critic_only, outputs)
        self.critic = _orthogonal(critic, 1.0, width + critic_only, 1)

    def features(self, obs: Tensor, memory: Tensor, done: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[B, T, O] -> [B × T, features], and the memory after the last step."""
        rows = obs.flatten(0, 1) if self.cnn is None else self.cnn(obs.flatten(0, 1))
        privileged = rows.shape[1] > self.actor_inputs
        x = self.encoder(rows[:, : self.actor_inputs] if privileged else rows)
        if self.lstm is not None:
            x, memory = self.lstm(x.unflatten(0, obs.shape[:2]), memory, done)
            x = x.flatten(0, 1)
        return torch.cat([x, rows[:, self.actor_inputs :]], dim=1) if privileged else x, memory


def _linear(inputs: int, outputs: int) -> nn.Module:
    return MLP(inputs, outputs, ())


def _orthogonal(network: Network, gain: float, inputs: int, outputs: int) -> nn.Module:
    module = network(inputs, outputs)
    if isinstance(module, OrthogonallyInitialisable):
        module.initialise_orthogonally(gain)
    return module
