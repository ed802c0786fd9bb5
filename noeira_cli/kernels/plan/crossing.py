"""Checks what torch hands back to generated code. Tracing only predicts an operator's results, and may be wrong."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from noeira_cli.kernels.plan.operations import HostCall, Operation, leaves
from noeira_cli.kernels.plan.views import View


class MistracedError(RuntimeError):
    """An operator's real result is not what tracing predicted."""


def checked_results(call: HostCall, results: Any) -> Iterator[tuple[View, Tensor]]:
    """Yield each result with the view that it belongs in, which has its shape and dtype but maybe other strides."""
    for view, result in zip(call.results, leaves(results), strict=False):
        if view is None:
            continue
        traced = view.shape, view.dtype
        real = (tuple(result.shape), result.dtype) if isinstance(result, Tensor) else None
        if real != traced and (view.count or (real is not None and result.numel())):
            raise MistracedError(
                f"{call.function} returns {real}, where torch's tracing predicts {traced}, so it cannot be compiled. "
                "Use trainer.compile=false."
            )
        if view.count:
            yield view, result


def rehearse(operations: Iterable[Operation]) -> None:
    """Run each of torch's own operators once on zeros, so that a mistraced one is found before training, on a CPU."""

    def zeros(view: Any) -> Any:
        if not isinstance(view, View):
            return view
        memory = torch.zeros(view.storage.bytes // view.dtype.itemsize, dtype=view.dtype)
        return memory.as_strided(view.shape, view.strides, view.offset)

    for call in operations:
        if isinstance(call, HostCall) and getattr(call.function, "namespace", None) == "aten" and any(call.results):
            arguments, keywords = fx.node.map_aggregate((call.arguments, call.keywords), zeros)
            try:
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    results = call.function(*arguments, **keywords)
            except (RuntimeError, IndexError, ValueError):  # it refuses zeros, and each real call is checked too
                continue
            list(checked_results(call, results))
