"""Captures a kernel as a CUDA graph, so that the host launches it with one call."""

import contextlib

import torch
from torch import nn

from noeira_cli.errors import first_line
from noeira_cli.kernels.freezing import Inspection
from noeira_cli.kernels.runner import CaptureError, Kernel, warm_up
from noeira_cli.system.graph_breaks import Call, graph_break, handling_breaks
from noeira_cli.system.processes import collector_paused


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
    """Capture a kernel, leaving its state unchanged. It must make no host reads, and not already be a CUDA graph.

    Raises FrozenStateError if it changes Python state.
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
