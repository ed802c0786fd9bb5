"""Turns each of a traced program's operators into operations on memory.

Tracing has already fixed every tensor's storage and strides, so an operator that only makes a view needs no code.
An operator or a dtype that has no rule here is left to torch. A tensor that is more than its memory is refused.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from noeira_cli.kernels.plan.formulas import DTYPES, FORMULAS, UnsupportedError, elementwise
from noeira_cli.kernels.plan.operations import Builder, HostCall, Operation, leaves, without_dead
from noeira_cli.kernels.plan.rules import RULES, with_bfloat16
from noeira_cli.kernels.plan.views import Storage, View
from noeira_cli.kernels.trace import Program

_DECOMPOSED = """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data addmm baddbmm elu elu_backward gelu
    gelu_backward hardtanh hardtanh_backward huber_loss huber_loss_backward leaky_relu leaky_relu_backward mse_loss
    mse_loss_backward binary_cross_entropy_with_logits nan_to_num native_layer_norm_backward silu silu_backward
    smooth_l1_loss smooth_l1_loss_backward linalg_cross
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Torch's own formulas for the operators that tracing should record as simpler ones."""
    from torch._decomp import get_decompositions

    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()]))


def lower(program: Program, builder: Builder) -> list[Operation]:
    """Return the program's operations in order, without those whose results are never used."""
    _refuse_hidden_aliases(program.tensors)
    lowering = _Lowering(program, builder)
    for node in program.graph.graph.nodes:
        lowering.visit(node)
    return without_dead(builder.operations)


def _refuse_hidden_aliases(tensors: Sequence[Tensor]) -> None:
    """Tensors that were made from one NumPy array have different storages, so their conflicts would be missed."""
    borrowed = [tensor.detach() for tensor in tensors if tensor.is_cpu and not tensor.untyped_storage().resizable()]
    for a, b in itertools.combinations(borrowed, 2):
        if a.untyped_storage()._cdata != b.untyped_storage()._cdata and np.shares_memory(a.numpy(), b.numpy()):
            raise NotImplementedError("Two of its buffers share one NumPy array's memory.")


class _Lowering:
    def __init__(self, program: Program, builder: Builder) -> None:
        self.program, self.builder = program, builder
        self._values: dict[fx.Node, Any] = {}
        self._storages: dict[int, Storage] = {}
        """By the identity of the fake storage that tracing used."""
        self._own: dict[int, Storage] = {}
        """Those of the kernel's own tensors."""
        self._tensors = iter(program.tensors)
        self._draws, self._calls = View.temporary((1,), torch.uint8), View.temporary((1,), torch.uint8)
        """Memory that holds nothing. Operations that all claim to write it keep their order."""

    def visit(self, node: fx.Node) -> None:
        if node.op == "placeholder":
            self._values[node] = self._bind(node, next(self._tensors))
        elif node.op == "get_attr":
            self._values[node] = self._bind(node, getattr(self.program.graph, str(node.target)))
        elif node.op == "call_function":
            given: Any = node.args, node.kwargs
            arguments, keywords = fx.node.map_arg(given, self._values.__getitem__)
            if node.target is operator.getitem:
                self._values[node] = arguments[0][arguments[1]]
            elif isinstance(node.target, torch._ops.HigherOrderOperator):
                raise NotImplementedError(f"The control flow of torch.{node.target} cannot be compiled.")
            elif not isinstance(node.target, torch._ops.OpOverload):
                self._opaque(node.target, arguments)
            else:
                self._values[node] = self._apply(node.target, arguments, keywords, node.meta.get("val"))

    def _bind(self, node: fx.Node, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        memory = tensor.untyped_storage()
        storage = self._own.setdefault(memory._cdata, Storage(memory.nbytes(), tensor))
        if isinstance(fake := node.meta.get("val"), Tensor):
            self._storages[fake.untyped_storage()._cdata] = storage
        return View.of(tensor, storage)

    def _view(self, fake: Any) -> Any:
        if isinstance(fake, list | tuple):
            return [self._view(each) for each in fake]
        if not isinstance(fake, Tensor):
            return fake
        if fake.is_conj() or fake.is_neg() or fake.layout != torch.strided:
            raise NotImplementedError("Sparse tensors and lazy conjugates cannot be compiled.")
        memory = fake.untyped_storage()
        return View.of(fake, self._storages.setdefault(memory._cdata, Storage(memory.nbytes())))

    def _apply(self, function: Any, arguments: Any, keywords: Any, fake: Any) -> Any:
        fakes = [each for each in leaves(fake) if isinstance(each, Tensor)]
        known = all(each.layout == torch.strided and each.untyped_storage()._cdata in self._storages for each in fakes)
        result, schema = self._view(fake), function._schema
        if fakes and known and (not schema.is_mutable or torch.Tag.inplace_view in function.tags):
            return result
        ordered = _in_schema_order(schema, arguments, keywords)
        before = len(self.builder.operations)
        try:
            self._natively(function, ordered, result)
        except UnsupportedError:
            self.builder.undo(before)
            self._on_host(function, arguments, keywords, ordered, result)
        return result

    def _natively(self, function: Any, arguments: list[Any], result: Any) -> None:
        namespace, name = function._schema.name.split("::")
        if (namespace, name) == ("_c10d_functional", "wait_tensor"):  # `_exchange` has waited already
            name = "clone"
        elif namespace != "aten" or any(each.is_out for each in function._schema.arguments):
            raise UnsupportedError
        if any(view.dtype not in DTYPES for view in _views((arguments, result))):
            return with_bfloat16(self.builder, name, result, arguments)
        in_place, name = function._schema.is_mutable, name.removesuffix("_")
        if name.startswith("_foreach_"):
            for index, out in enumerate(arguments[0] if in_place else result):
                own = [each[index] if isinstance(each, list | tuple) else each for each in arguments]
                self.builder.map(out, elementwise(name.removeprefix("_foreach_"), out, own, in_place))
        elif name in FORMULAS:
            self.builder.map(result, elementwise(name, result, arguments, in_place))
        elif rule := RULES.get(name) or self.builder.rules.get(name):
            rule(self.builder, result, *arguments)
        else:
            raise UnsupportedError

    def _on_host(self, function: Any, arguments: Any, keywords: Any, ordered: Sequence[Any], result: Any) -> None:
        schema = torch._C._SchemaInfo(function._schema)  # it also knows what batch norm's schema leaves unsaid
        touched = [
            (view, schema.is_mutable(parameter.name))
            for parameter, value in zip(function._schema.arguments, ordered, strict=True)
            for view in _views(value)
        ]
        given = {view.storage for view, _ in touched}
        results = [each if isinstance(each, View) and each.storage not in given else None for each in leaves(result)]
        touched += [(view, True) for view in _views(result)]  # an `out` argument may have been resized
        draws = torch.Tag.nondeterministic_seeded in function.tags
        touched.append((self._draws if draws else self._calls, True))
        if function.namespace not in ("aten", "_c10d_functional"):  # a user's operator may draw, and not say so
            touched.append((self._draws, True))
        if function.namespace == "_c10d_functional":
            function = functools.partial(_exchange, function)
        self.builder.add(HostCall(function, arguments, keywords, results, touched))

    def _opaque(self, function: Any, arguments: Sequence[View]) -> None:
        """A function given to `on_host`. It may draw numbers, and write any of the kernel's own tensors."""
        own = (View(each, torch.uint8, (each.bytes,), (1,)) for each in self._own.values())
        touched = [(view, True) for view in (*arguments, *own, self._draws, self._calls)]
        self.builder.add(HostCall(function, arguments, {}, [], touched))


def _exchange(collective: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Run a collective to its end, so that its result can be copied.

    Gloo's worker takes the GIL with its queue locked. So native code that held the GIL here could deadlock.
    """
    return torch.ops._c10d_functional.wait_tensor(collective(*arguments))


def _in_schema_order(schema: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    rest = schema.arguments[len(arguments) :]
    return [*arguments, *(keywords.get(parameter.name, parameter.default_value) for parameter in rest)]


def _views(value: Any) -> list[View]:
    return [each for each in leaves(value) if isinstance(each, View)]
