"""Compiles and captures a run's kernels. On failure it falls back to a slower execution mode, and records that."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import nn

from noeira_cli.errors import RunError, first_line, log
from noeira_cli.kernels.compiler import missing_tool
from noeira_cli.kernels.cpu.kernel import CpuKernel
from noeira_cli.kernels.cpu.reuse import SharedPlans
from noeira_cli.kernels.freezing import FrozenStateError
from noeira_cli.kernels.runner import Captured, CaptureError, GpuKernel, Kernel, capture, in_turn, prepare
from noeira_cli.report.display import Display
from noeira_cli.settings import Settings


class Choices(NamedTuple):
    """Which of a run's kernels are compiled, and by what. A resume keeps this, since each way rounds differently."""

    device: str
    """The type of the device that they were made for."""
    compiled: dict[str, str | None]
    """Each compiled kernel, with its back end if it is compiled for a GPU."""


class Fallback(TypedDict):
    """One entry of summary.json's `fallbacks`."""

    kernel: str
    asked: str
    ran: str
    cause: str


def execution_mode(compiled: bool, graph: bool) -> str:
    """Name an execution mode: eager, compiled, CUDA graph, or compiled + CUDA graph."""
    parts = [name for name, used in (("compiled", compiled), ("CUDA graph", graph)) if used]
    return " + ".join(parts) or "eager"


def in_one_line(fallbacks: Iterable[Fallback]) -> str:
    """Summarise the fallbacks in one line, for the end of a run's output."""
    each = "; ".join(f"{entry['kernel']} ran as '{entry['ran']}', not '{entry['asked']}'" for entry in fallbacks)
    return f"This run fell back to slower kernels: {each}. The causes are under `fallbacks` in its summary.json."


class Prepared(NamedTuple):
    """A kernel in the fastest execution mode that worked."""

    kernel: Kernel
    mode: str
    captured_from: Kernel | None = None
    """For a CUDA graph, the kernel that was captured, so that it can be captured again together with others."""
    backend: str | None = None
    """What compiled it, if that was for a GPU."""


class Preparer:
    """Prepares kernels, owns the run's CUDA graphs, and lists every fallback in `fallbacks`."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.graphs = device.type == "cuda" and settings.cuda_graph is not False
        self.compile_mode: str = settings.compile_mode
        self.fallbacks: list[Fallback] = []
        self.earlier_backends: dict[str, str | None] = {}
        """For a resumed run, the back end that compiled each kernel for a GPU before."""
        self._captured: list[Captured] = []
        self._plans_of = functools.cache(SharedPlans)

    def prepare(
        self, name: str, owner: nn.Module, kernel: Kernel, compiled: bool, display: Display, progress: str = ""
    ) -> Prepared:
        """Compile and capture `kernel` as asked. On failure, try again without compiling, and then run it eagerly."""
        device = next(owner.buffers()).device  # a task on the host is compiled for the CPU, wherever the learner is
        graph = self.graphs and device.type == self.device.type
        asked, causes, prepared = execution_mode(compiled, graph), [], Prepared(kernel, "eager")
        if compiled and (missing := missing_tool(device)):
            if not any(entry["cause"].startswith(missing) for entry in self.fallbacks):
                log.warning(missing)
            compiled, causes = False, [missing]
        for compiling in dict.fromkeys([compiled, False]):
            if not (compiling or graph):
                break
            try:
                with display.busy(f"{'compiling' if compiling else 'capturing'} the {name} kernel{progress}"):
                    prepared = self._attempt(name, owner, kernel, compiling, graph)
                break
            except FrozenStateError as error:  # no other mode would be right either
                log.warning(f"The {name} kernel runs eagerly, and so slower. {error}")
                causes.append(str(error))
                break
            except Exception as error:  # compilers and drivers fail in many ways, and eager still works
                failure = f"The {name} kernel cannot run as '{execution_mode(compiling, graph)}'"
                causes.append(self._warn_or_raise(failure, error))
        if causes:
            self.fallbacks.append(Fallback(kernel=name, asked=asked, ran=prepared.mode, cause=" ".join(causes)))
        return prepared

    def finish(self, name: str, started: Prepared, eager: Kernel, display: Display) -> Prepared:
        """Wait for the compiler, which for a CPU builds all kernels side by side. If it failed, return `eager`."""
        try:
            if isinstance(started.kernel, CpuKernel):
                with (
                    contextlib.nullcontext() if started.kernel.built() else display.busy(f"building the {name} kernel")
                ):
                    started.kernel.load()
        except Exception as error:
            cause = self._warn_or_raise(f"The {name} kernel cannot run as '{started.mode}'", error)
            self.fallbacks.append(Fallback(kernel=name, asked=started.mode, ran="eager", cause=cause))
            return Prepared(eager, "eager")
        return started

    def _attempt(self, name: str, owner: nn.Module, kernel: Kernel, compiled: bool, graph: bool) -> Prepared:
        asked, because = self._backend_for(name)
        ready = prepare(
            owner,
            kernel,
            compiled=compiled,
            mode=self.compile_mode,
            backend=asked,
            capture=capture if graph else None,
            obtain=lambda make: self._plans_of(owner).get(name, make),
        )
        backend, mode = None, execution_mode(compiled, graph)
        if isinstance(ready, GpuKernel):
            backend = ready.backend
            if because := ready.because or because:
                log.info(f"The {name} kernel is compiled by Inductor, not generated, because {because}.")
        return (
            Prepared(self._capture(owner, ready), mode, ready, backend)
            if graph
            else Prepared(ready, mode, None, backend)
        )

    def _backend_for(self, name: str) -> tuple[str, str | None]:
        """The back end to ask for on a GPU and, where that makes Inductor of `auto`, the reason."""
        if self.settings.kernels != "auto":
            return self.settings.kernels, None
        if earlier := self.earlier_backends.get(name):
            return earlier, "it was so before this resume" if earlier == "inductor" else None
        if self.settings.processes > 1:
            return "inductor", "all ranks must take the same back end, and a trial on each card might not agree"
        return "auto", None

    def join(self, name: str, owner: nn.Module, kernels: Sequence[Kernel], display: Display) -> Kernel | None:
        """Capture several kernels in one CUDA graph. Returns None if that fails."""
        try:
            with display.busy(f"capturing the {name} whole"):
                return self._capture(owner, in_turn(kernels))
        except Exception as error:
            cause = self._warn_or_raise(f"The {name} cannot be one CUDA graph", error)
            if all(entry["kernel"] != name for entry in self.fallbacks):
                fallback = Fallback(kernel=name, asked="one CUDA graph", ran="separate launches", cause=cause)
                self.fallbacks.append(fallback)
            return None

    def record_eager(self, name: str, cause: str) -> None:
        """Record a fallback for a kernel that is known in advance to allow neither compiling nor capture."""
        asked = execution_mode(not self.graphs, self.graphs)
        self.fallbacks.append(Fallback(kernel=name, asked=asked, ran="eager", cause=cause))

    def release(self) -> None:
        """Destroy every graph."""
        while self._captured:
            self._captured.pop().release()

    def _capture(self, owner: nn.Module, kernel: Kernel) -> Kernel:
        self._captured.append(capture(owner, kernel))
        return self._captured[-1]

    def _warn_or_raise(self, failure: str, error: Exception) -> str:
        """Warn, and return the cause. Raises RunError where the run cannot go on in a slower mode."""
        cause = str(error) if isinstance(error, CaptureError | FrozenStateError) else first_line(error)
        if isinstance(error, CaptureError) and torch.__version__ < "2.13":
            # Its generator stays marked as capturing, so the next random draw would raise.
            raise RunError(
                f"{failure} ({cause}), and torch {torch.__version__} cannot go on after a failed capture. "
                "Use trainer.cuda_graph=false."
            ) from None
        if self.graphs and self.settings.processes > 1:  # a second try would be out of step with the other ranks
            raise RunError(f"{failure}. {cause} Try trainer.compile=false or trainer.cuda_graph=false.") from None
        log.warning(f"{failure}, so it runs slower. {cause}")
        return cause
