"""Turns a function over a module's tensors into one flat program."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn


@dataclass(frozen=True)
class Program:
    """A graph that returns nothing, and the tensors it reads and writes in place."""

    graph: fx.GraphModule
    tensors: list[Tensor]

    def __call__(self) -> None:
        with torch.no_grad():
            self.graph(*self.tensors)


class _Call(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[[], None]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self) -> None:
        self.function()


def trace(owner: nn.Module, function: Callable[[], None]) -> Program:
    """Record `function`, backward passes included, without running it.

    It is recorded on fake tensors, so it raises where the function reads a value, makes a shape
    that depends on data, or uses a tensor that is not a parameter or buffer of `owner`.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    call = _Call(owner, function)
    state = dict(call.named_parameters()) | dict(call.named_buffers())

    def flat(*tensors: Tensor) -> tuple[()]:
        torch.func.functional_call(call, dict(zip(state, tensors, strict=True)), ())
        return ()

    graph = make_fx(flat, tracing_mode="fake")(*state.values())
    for node in graph.graph.nodes:
        # Torch records a host read, or a shape that depends on data, as a symbol.
        value = node.meta.get("val")
        numbers = value.shape if isinstance(value, Tensor) else [value]
        if any(isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) for number in numbers):
            raise RuntimeError(f"{node.target} depends on a tensor's value")

    tensors = []
    for node, tensor in zip(graph.graph.find_nodes(op="placeholder"), state.values(), strict=True):
        if node.users:
            tensors.append(tensor.detach())
        else:
            graph.graph.erase_node(node)
    graph.graph.set_codegen(fx.CodeGen())
    graph.recompile()
    return Program(graph, tensors)
