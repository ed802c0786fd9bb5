"""Turns a function over a module's tensors into one flat program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from noeira_cli.envs.task import Task
from noeira_cli.graph_breaks import host_call_recorder


@dataclass(frozen=True)
class Program:
    """A graph that returns nothing, and the tensors it reads and writes in place."""

    graph: fx.GraphModule
    tensors: list[Tensor]

    def __call__(self) -> None:
        with torch.no_grad():
            self.graph(*self.tensors)


_LIBRARY = torch.library.Library("noeira", "FRAGMENT")
_LIBRARY.define("host_call(int index, Tensor[] tensors) -> ()")
_LIBRARY.impl("host_call", lambda index, tensors: None, "CompositeExplicitAutograd")


def _tables(owner: nn.Module) -> list[dict[str, Any]]:
    """The dicts through which the module's code reaches its state, a simulator's fields included."""
    tables: list[Any] = [table for module in owner.modules() for table in (module._parameters, module._buffers)]
    return tables + [table for task in owner.modules() if isinstance(task, Task) for table in task.simulator_tensors()]


@contextmanager
def standing_in(owner: nn.Module, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    """Within the block, each of the module's tensors is replaced by its entry in `stand_ins`.

    Torch's `functional_call` would leave the stand-ins behind in a module that has two parents.
    """
    tables = _tables(owner)
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({name: stand_ins[tensor] for name, tensor in table.items() if isinstance(tensor, Tensor)})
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

    everything = (value for table in _tables(owner) for value in table.values() if isinstance(value, Tensor))
    state = list(dict.fromkeys([*owner.parameters(), *owner.buffers(), *everything]))
    host_calls: list[Callable[..., None]] = []

    def record(call: Callable[..., None], *tensors: Tensor) -> None:
        torch.ops.noeira.host_call(len(host_calls), tensors)
        host_calls.append(lambda *real: call(*real))  # a plain function, which a graph can name

    def flat(*tensors: Tensor) -> tuple[()]:
        with standing_in(owner, dict(zip(state, tensors, strict=True))):
            function()
        return ()

    token = host_call_recorder.set(record)
    try:
        graph = make_fx(flat, formulas, tracing_mode="fake")(*state)
    finally:
        host_call_recorder.reset(token)
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.noeira.host_call.default):
        node.target, node.args = host_calls[node.args[0]], tuple(node.args[1])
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
