"""Prepares a kernel for an execution mode. The kernel's own code is the same in every mode."""

import contextlib
import functools
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from noeira_cli.errors import first_line
from noeira_cli.kernels.compiler import find_compiler
from noeira_cli.kernels.cpu.kernel import CpuKernel, Plan
from noeira_cli.kernels.freezing import Inspection
from noeira_cli.kernels.gpu.kernel import TritonKernel
from noeira_cli.kernels.gpu.verdict import Capture, verdict
from noeira_cli.kernels.places import put_back
from noeira_cli.kernels.plan.lowering import decompositions
from noeira_cli.kernels.trace import Program, trace
from noeira_cli.system.files import cache_dir
from noeira_cli.system.graph_breaks import Call, graph_break, handling_breaks
from noeira_cli.system.processes import collector_paused

Kernel = Callable[[], Any]
"""A function of no arguments, whose state is the parameters and buffers of one module."""

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # Torch's own generator, not Inductor's: a compiled kernel then draws the numbers an eager one does.
    "fallback_random": True,
    # Tuning at compile time would allocate a copy of every input, the replay included. The first call tunes instead.
    "triton.autotune_at_compile_time": False,
}
if torch.__version__ < "2.13":
    # These passes would change the order of the draws.
    _INDUCTOR_OPTIONS |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    # This pass fails an assertion on the `_foreach_` operators that Adam uses.
    _INDUCTOR_OPTIONS["loop_ordering_after_fusion"] = False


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
    obtain: Callable[[Callable[[], Plan]], Plan] = operator.call,
) -> Kernel:
    """Trace `function`, and compile it if `compiled`. The state of `owner` is left unchanged.

    For a GPU, `backend` is that of `trainer.kernels`, `mode` is Inductor's, and `capture` is given if the kernel will
    run as a CUDA graph. For a CPU, the mode `profiled` shows each stage in torch's profiler, and `obtain` is given
    the function that plans, which it need not call.
    """
    if not compiled:
        return trace(owner, function)
    if all(tensor.is_cpu for tensor in owner.buffers()):
        plan = obtain(lambda: Plan.of(traced_for_plan(owner, function)))
        return CpuKernel(plan, find_compiler() or "g++", profiled=mode == "profiled")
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
    with put_back(state), torch.random.fork_rng(devices={tensor.device for tensor in state if tensor.is_cuda}):
        for _ in range(calls):
            kernel()


def with_inductor(program: Program, mode: str = "default") -> Callable[[], Any]:
    """Compile to GPU functions launched from Python. That needs no CUDA toolkit, and a CUDA graph removes the overhead.

    Nothing here is particular to CUDA, so the tests also run it on CPU tensors.
    """
    from torch._inductor import list_mode_options, standalone_compile

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir("inductor"))
    inputs: list[Any] = list(program.tensors)
    # Those of the `torch.compile` mode, without CUDA graphs: noeira captures kernels itself.
    chosen = {key: value for key, value in list_mode_options(mode).items() if "cudagraphs" not in key}
    options = {"config_patches": chosen | _INDUCTOR_OPTIONS}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # torch warns of its internals, and advises TF32
        # Unlike `torch._inductor.compile`, this goes through Inductor's cache of whole graphs.
        compiled = standalone_compile(program.graph, inputs, dynamic_shapes="from_example_inputs", options=options)
    return torch.no_grad()(functools.partial(compiled, *program.tensors))


class Captured:
    """A kernel as one CUDA graph or, if it has graph breaks, as one for each stretch between them."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel  # the graphs hold only the addresses of its constants and its compiled code
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._breaks: list[Call] = []

    def record(self, stream: torch.cuda.Stream) -> None:
        """Capture the kernel on `stream`. Nothing runs, not even the calls at its breaks."""

        def begin_graph() -> None:
            # One memory pool, since a tensor that one graph makes may be read by the next.
            pool = self._graphs[0].pool() if self._graphs else None
            self._graphs.append(torch.cuda.CUDAGraph())
            recording.enter_context(torch.cuda.graph(self._graphs[-1], pool, stream, "thread_local"))

        def break_graph(call: Call) -> None:
            recording.close()
            self._breaks.append(call)
            begin_graph()

        # The outermost block restores the current stream, which a failed capture does not.
        with torch.cuda.stream(stream), contextlib.ExitStack() as recording, handling_breaks(break_graph):
            begin_graph()
            self._kernel()

    def __call__(self) -> None:
        self._graphs[0].replay()
        for call, graph in zip(self._breaks, self._graphs[1:], strict=True):
            graph_break(call)
            graph.replay()

    def release(self) -> None:
        """Destroy the graphs now, even if a traceback still refers to them. It does not wait for the device."""
        for graph in self._graphs:
            graph.reset()


def capture(owner: nn.Module, kernel: Kernel) -> Captured:
    """Capture a kernel as a CUDA graph, so that the host launches it with one call. Its state is left unchanged.

    It must make no host reads, and not already be a CUDA graph. Raises FrozenStateError if it changes Python state.
    """
    device = next(owner.buffers()).device
    side = torch.cuda.Stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(side), Inspection(owner).watching():
            warm_up(owner, kernel)
    finally:
        torch.cuda.current_stream(device).wait_stream(side)

    captured = Captured(kernel)
    try:
        with collector_paused():  # a collection could free device memory in the middle of the capture
            captured.record(side)
    except Exception as error:
        captured.release()
        # Ending a broken capture raises too, and says less than the error that broke it.
        raise CaptureError(first_line(error.__context__ or error)) from error
    return captured
