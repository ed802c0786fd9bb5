"""What an agent builds its networks with."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn

if TYPE_CHECKING:
    from noeira_cli.networks.cnn import CNN

Network = Callable[[int, int], nn.Module]
"""Builds a module from its numbers of inputs and outputs."""


def kind_of(network: object) -> str:
    """The `network_kind` that a network or its class declares. Any but `layers` is built and used in its own way."""
    return getattr(network, "network_kind", "layers")


class Networks(NamedTuple):
    """The `network` settings, ready to use."""

    actor: Network
    critic: Network
    """Builds every network that is not an actor."""
    normalize_obs: bool = False
    cnn: "CNN | None" = None
    """For images: the encoder whose outputs the other networks take."""


# A network may have any of the methods below, as `MLP` does. An agent calls those that it has.


@runtime_checkable
class Renormalisable(Protocol):
    """CrossQ asks its networks for batch renormalisation."""

    def add_batch_renorm(self, warm_up: int) -> None: ...


@runtime_checkable
class OrthogonallyInitialisable(Protocol):
    """PPO starts its networks from orthogonal weights."""

    def initialise_orthogonally(self, output_gain: float) -> None: ...


@runtime_checkable
class Encoder(Protocol):
    """PPO's shared encoder ends at its last hidden layer, whose width `drop_head` returns."""

    def drop_head(self) -> int: ...


@runtime_checkable
class TransposedWeights(Protocol):
    """Tells Muon which matrices are stored as [inputs, outputs]. The module's other parameters are vectors."""

    def transposed_weights(self) -> list[Tensor]: ...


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
