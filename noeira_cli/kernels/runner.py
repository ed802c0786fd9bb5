"""Prepares a kernel for an execution mode. The kernel's own code is the same in every mode."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from noeira_cli.errors import first_line
from noeira_cli.kernels.compiler import find_compiler, with_inductor
from noeira_cli.kernels.cpu.kernel import CpuKernel
from noeira_cli.kernels.gpu.kernel import TritonKernel
from noeira_cli.kernels.gpu.verdict import Capture, verdict
from noeira_cli.kernels.plan.lowering import decompositions
from noeira_cli.kernels.trace import Program, trace

Kernel = Callable[[], Any]
"""A function of no arguments, whose state is the parameters and buffers of one module."""


class CaptureError(RuntimeError):
    """A kernel failed while CUDA was recording it, rather than in its warm-up."""


@dataclass(frozen=True)
class GpuKernel:
    """A kernel that is compiled for a GPU, with the back end that it took."""

    run: Kernel
    backend: Literal["triton", "inductor"]
    because: str | None = None
    """Why the generated kernel gave way to Inductor, if it did."""

    def __call__(self) -> None:
        self.run()


def prepare(
    owner: nn.Module,
    function: Kernel,
    *,
    compiled: bool = False,
    mode: str = "default",
    backend: str = "auto",
    capture: Capture | None = None,
) -> Kernel:
    """Trace `function`, and compile it if `compiled`. The state of `owner` is left unchanged.

    For a GPU, `backend` is that of `trainer.kernels`, `mode` is Inductor's, and `capture` is given if the kernel will
    run as a CUDA graph. For a CPU, the mode `profiled` shows each stage in torch's profiler.
    """
    if not compiled:
        return trace(owner, function)
    if all(tensor.is_cpu for tensor in owner.buffers()):
        return CpuKernel(traced_for_plan(owner, function), find_compiler() or "g++", profiled=mode == "profiled")
    eager = trace(owner, function)
    if backend == "inductor":
        return GpuKernel(with_inductor(eager, mode), "inductor")
    try:
        generated = TritonKernel(traced_for_plan(owner, function))
        found = verdict(owner, generated, eager, capture)
        because = found.fault
    except Exception as error:  # Triton and drivers fail in many ways
        if backend == "triton" or isinstance(error, CaptureError):
            raise
        because = f"it cannot be built ({first_line(error)})"
    if because is None and backend == "auto" and found.generated > found.eager:
        because = f"it takes {found.generated:,.0f} µs, and eager code {found.eager:,.0f}"
    if because is None:
        return GpuKernel(generated, "triton")
    if backend == "triton":
        raise RuntimeError(f"The generated kernel is wrong: {because}.")
    return GpuKernel(with_inductor(eager, mode), "inductor", because)


def traced_for_plan(owner: nn.Module, function: Kernel) -> Program:
    """Trace `function` in the operators that the planner has rules for."""
    with contextlib.ExitStack() as stack:
        if any(isinstance(module, nn.RNNBase) for module in owner.modules()):
            # These libraries' recurrent layers keep a workspace whose size tracing does not know.
            libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
            for library in libraries:
                stack.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False
        return trace(owner, function, decompositions())


def in_turn(kernels: Sequence[Kernel]) -> Kernel:
    """Return one kernel that calls each of these in order."""
    compiled = [kernel for kernel in kernels if isinstance(kernel, CpuKernel) and kernel.draws_ahead]
    if len(compiled) == len(kernels) > 1:
        return functools.partial(CpuKernel.run_in_turn, compiled)

    def run() -> None:
        for kernel in kernels:
            kernel()

    return run


def warm_up(owner: nn.Module, kernel: Kernel, calls: int = 2) -> None:
    """Run the kernel so that libraries set themselves up, then put back all that it changed.

    Buffers that are not persistent, such as the replay's rows, are too large to copy. The loop
    prepares its kernels before it loads or stores any experience, and clears the replay afterwards.
    """
    state = [value for value in owner.state_dict().values() if isinstance(value, torch.Tensor)]
    saved = [tensor.clone() for tensor in state]
    try:
        with torch.random.fork_rng(devices={tensor.device for tensor in state if tensor.is_cuda}):
            for _ in range(calls):
                kernel()
    finally:
        for tensor, before in zip(state, saved, strict=True):
            tensor.copy_(before)
