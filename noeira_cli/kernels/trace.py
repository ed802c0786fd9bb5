"""Turns a function over a module's tensors into one flat program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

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


@contextmanager
def standing_in(owner: nn.Module, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    """Within the block, each of the module's parameters and buffers is replaced by its entry in `stand_ins`.

    Torch's `functional_call` would leave the stand-ins behind in a module that has two parents.
    """
    tables: list[Any] = [table for module in owner.modules() for table in (module._parameters, module._buffers)]
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({name: stand_ins[tensor] for name, tensor in table.items() if tensor is not None})
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)


def trace(owner: nn.Module, function: Callable[[], None], formulas: dict[Any, Any] | None = None) -> Program:
    """Record `function`, backward passes included, without running it.

    It is recorded on fake tensors, so it raises where the function reads a value, makes a shape
    that depends on data, or uses a tensor that is not a parameter or buffer of `owner`.
    `formulas` maps operators to the decompositions that are recorded in their place.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    state = [*owner.parameters(), *owner.buffers()]

    def flat(*tensors: Tensor) -> tuple[()]:
        with standing_in(owner, dict(zip(state, tensors, strict=True))):
            function()
        return ()

    graph = make_fx(flat, formulas, tracing_mode="fake")(*state)
    for node in graph.graph.nodes:
        # Torch records a host read, or a shape that depends on data, as a symbol.
        value = node.meta.get("val")
        numbers = value.shape if isinstance(value, Tensor) else [value]
        if any(isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) for number in numbers):
            raise RuntimeError(f"{node.target} depends on a tensor's value")

    tensors = []
    for node, tensor in zip(graph.graph.find_nodes(op="placeholder"), state, strict=True):
        if node.users:
            tensors.append(tensor.detach())
        else:
            graph.graph.erase_node(node)
    graph.graph.set_codegen(fx.CodeGen())
    graph.recompile()
    return Program(graph, tensors)
