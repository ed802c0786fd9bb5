"""Turns a function over a module's tensors into one flat program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from noeira_cli.kernels.freezing import CHANGE_IN_PLACE, Inspection
from noeira_cli.system.graph_breaks import host_call_recorder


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
    """The dicts through which the module's code reaches its state, with any that a module's `outside_tensors` gives."""
    tables: list[Any] = [table for module in owner.modules() for table in (module._parameters, module._buffers)]
    return tables + [table for module in owner.modules() for table in getattr(module, "outside_tensors", list)()]


def tensors_of(owner: nn.Module) -> list[Tensor]:
    """All that the module's kernels may use, once each."""
    everything = (value for table in _tables(owner) for value in table.values() if isinstance(value, Tensor))
    return list(dict.fromkeys([*owner.parameters(), *owner.buffers(), *everything]))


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


@contextmanager
def _changed_only_in_place(owner: nn.Module, inspection: Inspection) -> Iterator[None]:
    """Report what the block does to the module's tensors that is no operator, and so cannot be recorded."""

    def described() -> dict[tuple[nn.Module, str], tuple[Any, Any, Any]]:
        tables = ((module, table) for module in owner.modules() for table in (module._parameters, module._buffers))
        return {
            (module, name): (tensor, _memory(tensor), tensor is not None and tensor.requires_grad)
            for module, table in tables
            for name, tensor in table.items()
        }

    before = described()
    yield
    after, left = described(), []
    for (module, name), (old, memory, trained) in before.items():
        new, new_memory, now_trained = after.get((module, name), (None, None, False))
        label = f"{inspection.name(module)}.{name}"
        if new is not old or new_memory != memory:
            subject = label if new is not old else f"{label}.data"
            inspection.report(f"It assigns to {{}}, which would be lost. {CHANGE_IN_PLACE}", subject)
        elif now_trained != trained:
            inspection.report("It changes {}. Set that once, in __init__, or change it back.", f"{label}.requires_grad")
        elif trained and new.is_leaf and new.grad is not None:
            left.append(f"{label}.grad")
    for label in left[:1]:
        inspection.report("It leaves gradients for its next call, as in {}. Use torch.autograd.grad.", label)


def _memory(tensor: Tensor | None) -> object:
    if tensor is None or tensor.layout != torch.strided:
        return None
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()


def trace(owner: nn.Module, function: Callable[[], None], formulas: dict[Any, Any] | None = None) -> Program:
    """Record `function`, backward passes included, without running it.

    It is recorded on fake tensors, so it raises where the function reads a value, makes a shape
    that depends on data, or uses a tensor that is not a parameter or buffer of `owner`. It raises
    FrozenStateError if the function changes Python state, and leaves that state as it was, whatever happens.
    `formulas` maps operators to the decompositions that are recorded in their place.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    state = tensors_of(owner)
    host_calls: list[Callable[..., None]] = []
    inspection = Inspection(owner, function)

    def record(call: Callable[..., None], *tensors: Tensor) -> None:
        torch.ops.noeira.host_call(len(host_calls), tensors)
        host_calls.append(lambda *real: call(*real))  # a plain function, which a graph can name

    def flat(*tensors: Tensor) -> tuple[()]:
        with standing_in(owner, dict(zip(state, tensors, strict=True))), _changed_only_in_place(owner, inspection):
            function()
        return ()

    token = host_call_recorder.set(record)
    try:
        with inspection.watching():
            graph = make_fx(flat, formulas, tracing_mode="fake")(*state)
    finally:
        host_call_recorder.reset(token)
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.noeira.host_call.default):
        node.target, node.args = host_calls[node.args[0]], tuple(node.args[1])
    for node in reversed(graph.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":  # the marks of `record_function`
            graph.graph.erase_node(node)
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
