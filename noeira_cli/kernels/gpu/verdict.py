"""Tries a generated kernel on the card before it is trusted: against the eager program, for results and for speed."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from noeira_cli.kernels.compiler import cached_path, write_cached
from noeira_cli.kernels.gpu.kernel import TritonKernel
from noeira_cli.kernels.places import put_back
from noeira_cli.kernels.trace import Program
from noeira_cli.system.randomness import stream

_MOST_BYTES = 64 << 20
"""Of a larger tensor, such as a replay, only the first rows are compared and put back."""
_TIMED_SECONDS, _MOST_CALLS = 0.05, 50
_TOLERANCE, _REDUCED_TOLERANCE = 0.02, 0.2
"""Of a tensor's change, by its norm. One ReLU that rounds to the other side of 0 moves a gradient by about 0.5%."""

Capture = Callable[[nn.Module, Callable[[], Any]], Any]
"""Makes a CUDA graph of a kernel, which can be called and released."""


class Verdict(NamedTuple):
    """What the trial found. The times are of one call, in microseconds."""

    fault: str | None
    generated: float
    eager: float


def verdict(owner: nn.Module, kernel: TritonKernel, eager: Program, capture: Capture | None) -> Verdict:
    """Return this build's verdict on this kind of card, from the cache if it is there. It changes no state.

    With `capture`, both run as CUDA graphs, as they would in training.
    """
    import triton

    card = torch.cuda.get_device_name(eager.tensors[0].device)
    options = [getattr(step, "options", None) for step in kernel.source.steps]
    shapes = [(tensor.shape, tensor.dtype) for tensor in eager.tensors]
    versions = torch.__version__, triton.__version__
    build = card, versions, capture is None, kernel.source.text, options, eager.graph.code, shapes
    path = cached_path(repr(build), ".verdict")
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads(path.read_bytes()))
    found = trial(owner, kernel, eager, capture)
    write_cached(path, json.dumps(found._asdict()).encode())
    return found


def trial(owner: nn.Module, kernel: TritonKernel, eager: Program, capture: Capture | None) -> Verdict:
    """Run both from one state, with the same draws, and compare what they leave."""
    device = eager.tensors[0].device
    state = [_first_rows(tensor) for tensor in eager.tensors]
    results, times = [], []
    with contextlib.ExitStack() as stack, torch.no_grad(), put_back(state):
        ways: list[Callable[[], Any]] = [kernel, eager]
        if capture is not None:
            for index, way in enumerate(ways):
                ways[index] = graph = capture(owner, way)
                stack.callback(graph.release)
        with stream(0, "trial", device=device):
            _fill_in(owner, eager.tensors)
        for way in ways:
            kernel.temporaries.fill_(255)  # NaN, so that a read that comes too early shows
            after, microseconds = _timed(way, state)
            results.append(after)
            times.append(microseconds)
        reduced = torch.backends.cuda.matmul.allow_tf32 or "bfloat16" in eager.graph.code
        tolerance = _REDUCED_TOLERANCE if reduced else _TOLERANCE
        for before, ours, theirs in zip(state, *results, strict=True):
            if _differs(before, ours, theirs, tolerance):
                names = {one.data_ptr(): name for name, one in (*owner.named_parameters(), *owner.named_buffers())}
                name = names.get(before.data_ptr(), "tensor")
                return Verdict(f"it gives another {name} than eager code does", *times)
    return Verdict(None, *times)


def _first_rows(tensor: Tensor) -> Tensor:
    return tensor[: max(1, len(tensor) * _MOST_BYTES // tensor.nbytes)] if tensor.nbytes > _MOST_BYTES else tensor


def _fill_in(owner: nn.Module, tensors: Sequence[Tensor]) -> None:
    """Before training, much of the state is 0, which would hide a fault. Give it small random values.

    A module whose data must fit together, as a replay's does, offers its own as `trial_values`: pairs of tensors and
    what to copy into them.
    """
    for tensor in map(_first_rows, tensors):
        if tensor.is_floating_point() and not tensor.any():
            tensor.uniform_(0, 1e-3)
    own = {tensor.data_ptr() for tensor in tensors}
    for module in (module for module in owner.modules() if hasattr(module, "trial_values")):
        for tensor, values in module.trial_values():  # type: ignore[operator]
            if tensor.data_ptr() in own:
                _first_rows(tensor).copy_(_first_rows(values))


def _differs(before: Tensor, ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    if not theirs.is_floating_point():  # a near tie may be broken the other way
        return bool((ours != theirs).sum() > tolerance * theirs.numel())
    finite = theirs.isfinite()
    if (ours.isfinite() != finite).any():
        return True
    error, change, size = (
        torch.where(finite & (theirs != before) if own else finite, each.double(), 0).nan_to_num(0, 0, 0).norm()
        for each, own in ((ours - theirs, False), (theirs - before, True), (theirs, True))
    )
    return bool(error > tolerance * change + 1e-6 * (size + 1e-3))


def _timed(way: Callable[[], Any], state: Sequence[Tensor]) -> tuple[list[Tensor], float]:
    """Call it a few times from one state. Returns the state that it leaves, and its least time in microseconds."""
    times: list[float] = []
    deadline = time.monotonic() + _TIMED_SECONDS
    while True:
        with put_back(state), stream(0, "trial", 1, state[0].device):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            way()
            end.record()
            end.synchronize()
            times.append(1e3 * start.elapsed_time(end))
            if len(times) == _MOST_CALLS or time.monotonic() > deadline:
                return [tensor.clone() for tensor in state], min(times)
