"""What an agent builds its networks with."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from noeira_cli.networks.cnn import CNN

Network = Callable[[int, int], nn.Module]
"""Builds a module from its numbers of inputs and outputs. An agent calls any of these methods that it has, as MLP does:

- `add_batch_renorm(warm_up)`: CrossQ asks its networks for batch renormalisation.
- `add_layer_norm()`: ReBRAC and RLPD ask their critics for layer norm.
- `initialise_orthogonally(output_gain)`: PPO starts its networks from orthogonal weights.
- `drop_head()`: PPO's shared encoder ends at its last hidden layer, whose width this returns.
- `transposed_weights()`: tells Muon which matrices are [inputs, outputs]. The module's other parameters are vectors.
"""
Step = dict[str, Any]
"""One step of a policy in `format=bin`. export/run_bin.py defines each `op`."""


def kind_of(network: object) -> str:
    """The `network_kind` that a network or its class declares. Any but `layers` is built and used in its own way."""
    return getattr(network, "network_kind", "layers")


class Networks(NamedTuple):
    """The `network` settings, ready to use."""

    actor: Network
    critic: Network
    """Builds every network that is not an actor."""
    normalize_obs: bool = False
    cnn: CNN | None = None
    """For images: the encoder whose outputs the other networks take."""

    def with_layer_norm_critics(self) -> "Networks":
        """These, with layer norm in each critic that can add it. Any other must bring its own."""

        def critic(inputs: int, outputs: int) -> nn.Module:
            module = self.critic(inputs, outputs)
            if add_layer_norm := getattr(module, "add_layer_norm", None):
                add_layer_norm()
            return module

        return self._replace(critic=critic)


class BinWriter(Protocol):
    """A module that has a form in `format=bin` returns its steps from `bin_steps(writer, name)`.

    Tensors are stored in the order of the calls to `writer`, under names that start with `name`.
    """

    def steps_of(self, module: nn.Module, name: str) -> list[Step]: ...
    def step(self, op: str, name: str, **tensors: Tensor) -> Step: ...
    def linear(self, name: str, weight: Tensor, bias: Tensor | None = None) -> Step: ...
    def store(self, name: str, tensor: Tensor) -> object: ...


class FirstColumns(nn.Module):
    """Passes on the first `count` columns: the actor's part of an observation."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.count]


def on_first_columns(network: Network, count: int, inputs: int, outputs: int) -> nn.Module:
    """Build a network that reads only the first `count` of its `inputs`. It may also be given just those."""
    module = network(count, outputs)
    return module if count == inputs else nn.Sequential(FirstColumns(count), module)
