"""Gives an agent's optimisers of torch.optim what noeira's own have: a place in checkpoints, and shared gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from noeira_cli.errors import log
from noeira_cli.kernels.python_state import PythonState
from noeira_cli.networks import replicas

_PLAIN = (Tensor, int, float, bool, str, type(None))


class TorchOptimisers:
    """Those that the agents hold, anywhere. Their settings, such as `lr`, stay what the agents made them."""

    def __init__(self, agents: Sequence[nn.Module]) -> None:
        self._named: dict[str, torch.optim.Optimizer] = {}
        for index, agent in enumerate(agents):
            state, suffix = PythonState(agent), f" of policy {index}" if index else ""
            found = (one for one in state.found if isinstance(one, torch.optim.Optimizer))
            self._named |= {state.paths[id(one)] + suffix: one for one in found}

    def share_gradients(self) -> None:
        """Have each average its gradients over the ranks before it steps."""
        for optimiser in self._named.values():
            optimiser.register_step_pre_hook(_average_gradients)

    def saved(self) -> dict[str, Any]:
        """The state of each one that holds only what a checkpoint may: tensors and plain values."""
        states = {name: optimiser.state_dict()["state"] for name, optimiser in self._named.items()}
        return {name: state for name, state in states.items() if all(type(one) in _PLAIN for one in tree_leaves(state))}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Load what `saved` gave."""
        for name, optimiser in self._named.items():
            if name in saved:
                optimiser.load_state_dict(optimiser.state_dict() | {"state": saved[name]})
            else:
                log.warning(f"The checkpoint lacks the state of {name}, so this is not an exact continuation.")


@torch.no_grad()
def _average_gradients(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    if gradients := [one.grad for group in optimiser.param_groups for one in group["params"] if one.grad is not None]:
        torch._foreach_copy_(gradients, list(replicas.average(gradients)))
