"""The parts of a policy: heads that turn a network's outputs into actions, and the on-policy network before them.

They avoid `torch.distributions`, whose checks read the device.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from noeira_cli.networks.factory import BinWriter, Network, Networks, Step, on_first_columns
from noeira_cli.networks.mlp import MLP

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0
ILLEGAL = -1e30
"""The score of a choice that cannot be made. It is finite, so that a row with no legal choice gives no NaN."""
OWN_ENCODER_WIDTH = 128
"""The number of outputs that a user's network is built with when it serves as an encoder."""


class SquashedGaussian(nn.Module):
    """A diagonal Gaussian through tanh. `body` gives the means, then the log standard deviations."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action."""
        mean, _ = self.body(obs).chunk(2, dim=-1)
        return torch.tanh(mean)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterised action and its log-density."""
        return self.squash(self.body(obs))

    def bound(self, log_std: Tensor) -> Tensor:
        """Keep the body's log standard deviations within limits."""
        return log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)

    def squash(self, outputs: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The action and log-density for the body's `outputs`, and standard normal `noise`, by default fresh."""
        mean, log_std = outputs.chunk(2, dim=-1)
        log_std = self.bound(log_std)
        noise = torch.randn(mean.shape, device=mean.device) if noise is None else noise
        raw = mean + log_std.exp() * noise
        gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        # log(1 - tanh²), in a form that stays exact where tanh rounds to 1.
        squash = 2 * (math.log(2) - raw - softplus(-2 * raw))
        return torch.tanh(raw), (gaussian - squash).sum(-1)


class Gaussian(nn.Module):
    """A diagonal Gaussian whose mean is a network's output, and whose log standard deviation is a parameter."""

    def __init__(self, size: int, log_std: float = 0.0) -> None:
        super().__init__()
        self.inputs = size
        self.log_std = nn.Parameter(torch.full((size,), log_std))

    def mode(self, mean: Tensor) -> Tensor:
        """Return the most likely action."""
        return mean

    def sample(self, mean: Tensor) -> Tensor:
        """Sample an action, without clipping it."""
        return mean + self.log_std.exp() * torch.randn(mean.shape, device=mean.device)

    def score(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The action's log-density and the distribution's entropy: [B] each."""
        spread = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        log_prob = -0.5 * ((action - mean) * (-self.log_std).exp()).square().sum(-1) - spread
        return log_prob, (spread + 0.5 * self.inputs).expand(len(mean))


class Categorical(nn.Module):
    """An independent categorical distribution for each action dimension, from concatenated logits."""

    columns: Tensor
    padding: Tensor

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        self.inputs, self.ragged = sum(choices), len(set(choices)) > 1
        sizes, offsets = torch.tensor(choices)[:, None], torch.arange(max(choices))
        self.register_buffer("padding", offsets >= sizes, persistent=False)
        self.register_buffer("columns", sizes.cumsum(0) - sizes + offsets * (offsets < sizes), persistent=False)

    def _table(self, logits: Tensor) -> Tensor:
        """Arrange the logits as [B, dimensions, most choices], padding the dimensions that have fewer."""
        if self.ragged:
            return logits[:, self.columns].masked_fill(self.padding, 2 * ILLEGAL)
        return logits.unflatten(1, self.columns.shape)

    def mode(self, logits: Tensor) -> Tensor:
        """Return the most likely choices: [B, dimensions]."""
        return self._table(logits).argmax(-1)

    def forward(self, logits: Tensor) -> Tensor:
        return self.mode(logits)

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        return [{"op": "best_of_each", "choices": (~self.padding).sum(1).tolist()}]

    def sample(self, logits: Tensor) -> Tensor:
        """Sample a choice in each dimension: [B, dimensions]."""
        table = self._table(logits)
        return (table + gumbel(table)).argmax(-1)

    def score(self, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The choices' log-probability and the distribution's entropy: [B] each."""
        table = self._table(logits).float().log_softmax(-1)
        chosen = action[..., None] == torch.arange(table.shape[-1], device=table.device)
        return torch.where(chosen, table, 0).sum((1, 2)), -(table.exp() * table).sum((1, 2))


def without_illegal(scores: Tensor, mask: Tensor) -> Tensor:
    """Lower the scores of the choices where `mask` is 0, so far that none is ever sampled or the best."""
    return scores.masked_fill(mask == 0, ILLEGAL)


def gumbel(like: Tensor) -> Tensor:
    """Draw Gumbel noise. The argmax of its sum with log-weights is a sample in proportion to the weights."""
    return -(-torch.rand(like.shape, device=like.device).clamp(min=1e-20).log()).log()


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
            hidden, cell = self.cell(x_gates, hidden, cell)
            outputs.append(hidden)
            if done is not None:
                hidden, cell = (part.masked_fill(done[:, index, None], 0) for part in (hidden, cell))
        return torch.stack(outputs, dim=1), torch.cat([hidden, cell], dim=1)

    def cell(self, x_gates: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """One step, from what `from_input` made of its input. Returns the next hidden and cell states."""
        input_gate, forget_gate, candidate, output_gate = (x_gates + self.from_hidden(hidden)).chunk(4, dim=1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell

    def bin_steps(self, writer: BinWriter, name: str) -> list[Step]:
        weights = {"weight_ih": self.from_input.weights[0].T, "weight_hh": self.from_hidden.weights[0].T}
        biases = {"bias_ih": self.from_input.biases[0][0], "bias_hh": self.from_hidden.biases[0][0]}
        return [writer.step("lstm", name, **weights, **biases)]


class ActorCritic(nn.Module):
    """The on-policy network: action and value heads, alone or on a shared encoder with an optional LSTM.

    `features` runs the layers that actor and critic share. The heads `actor` and `critic` take its result.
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
            drop_head = getattr(self.encoder, "drop_head", None)
            width = drop_head() if drop_head else OWN_ENCODER_WIDTH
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
    if initialise := getattr(module, "initialise_orthogonally", None):
        initialise(gain)
    return module
