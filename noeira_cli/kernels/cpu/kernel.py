"""A program that is built as a shared library for the CPU, and bound to its tensors."""

import ctypes
import functools
import itertools
import math
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from noeira_cli.kernels.compiler import cached_library
from noeira_cli.kernels.cpu.builder import Call, CpuBuilder, Target, this_processor
from noeira_cli.kernels.cpu.source import Source
from noeira_cli.kernels.plan.lowering import lower
from noeira_cli.kernels.plan.operations import HostCall, Operation
from noeira_cli.kernels.plan.schedule import Fusion, Stage, schedule
from noeira_cli.kernels.plan.views import View
from noeira_cli.kernels.trace import Program

BLOCK_ROWS = 64
"""The rows that a thread takes through a fusion at once: enough to repay reading the weights, few enough to cache."""
TASKS_PER_THREAD, MAX_TASKS = 2, 64
_WORTH_A_TASK = 10_000  # nanoseconds
_FAULTS = {1: IndexError("An index is out of range in a compiled kernel."), 2: ZeroDivisionError("integer division")}
_HERE = Path(__file__).parent
_FLAGS = ["-O2", "-std=c++17", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing", "-w"]
# Without contraction, and without peeling to reach an aligned address, a value's bits never depend on its place.
_KERNEL_FLAGS = ["-ffp-contract=off", "--param=vect-max-peeling-for-alignment=0", "--param=vect-epilogues-nomask=0"]
_KERNEL_FLAGS += ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"]

Piece = tuple[Fusion, int, int, int]
"""A range of a fusion's units, and how many of them are taken at once."""


class Plan(NamedTuple):
    """A program's stages and calls to torch, in order, and their C++."""

    steps: Sequence[Stage | HostCall]
    source: Source

    @classmethod
    def of(cls, program: Program) -> "Plan":
        """Plan a program for this processor."""
        operations = lower(program, CpuBuilder(this_processor()))
        _rehearse(operations)
        steps = schedule(operations)
        return cls(steps, Source(steps))


class CpuKernel:
    """Making one starts the compiler, and `load` or the first call waits for it.

    Its results do not depend on the number of threads, or on which of them does what.
    Like a CUDA graph, it holds its tensors' addresses. With `profiled`, each stage shows in torch's profiler.
    """

    running_since: ClassVar[float | None] = None
    """When the call that is now under way began, by `time.monotonic`."""

    def __init__(self, plan: Plan, compiler: str, profiled: bool = False) -> None:
        target = this_processor()
        self._runtime = _build_runtime(compiler, target)
        self.steps, self.source = plan
        command = [compiler, *_FLAGS, *_KERNEL_FLAGS, *target.flags]
        self._library = _in_background(lambda: _build(self.source.text, command))
        self._threads, self._profiled = torch.get_num_threads(), profiled
        self._calls: list[Callable[[], Any]] | None = None
        self.draws_ahead = all(call.only_draws() for call in self.steps if isinstance(call, HostCall))
        """Whether torch only draws random numbers for it, which `run_in_turn` can do beforehand."""

    def built(self) -> bool:
        """Whether the compiler has ended."""
        return self._runtime.done() and self._library.done()

    def load(self) -> list[Callable[[], Any]]:
        """Wait for the compiler, and bind the code to its memory. Returns the calls that one run of it makes."""
        if self._calls is None:
            runtime, library = self._runtime.result(), ctypes.CDLL(str(self._library.result()))
            self._run_job = runtime.run_job
            self._run_job.restype, self._run_job.argtypes = ctypes.c_bool, [ctypes.c_void_p]
            self._functions = {fusion: _address(library[f"fusion{n}"]) for n, fusion in enumerate(self.source.fusions)}
            self._fault = ctypes.c_int()
            self._shared = torch.zeros(self.source.shared_bytes, dtype=torch.uint8)
            table: list[int | None] = [ctypes.addressof(self._fault), self._shared.data_ptr()]
            table += [_address(runtime.pack), _address(runtime.multiply)]
            table += [each.tensor.untyped_storage().data_ptr() for each in self.source.bound if each.tensor is not None]
            self._table = np.array(table, np.uint64)
            calls: list[Callable[[], Any]] = []
            for on_host, run in itertools.groupby(self.steps, lambda step: isinstance(step, HostCall)):
                steps: list[Any] = list(run)
                if on_host:
                    calls += map(self._host_call, steps)
                elif self._profiled:
                    calls += [torch.profiler.record_function(_describe(stage))(self._job([stage])) for stage in steps]
                else:
                    calls.append(self._job(steps))
            ahead = [step for step in self.steps if isinstance(step, HostCall) and self.draws_ahead]
            self._draws = [(one.bound(self._tensor), self._tensor(out)) for one in ahead for out in one.results if out]
            self._calls = calls
        return self._calls

    def __call__(self) -> None:
        calls = self.load()
        CpuKernel.running_since = time.monotonic()
        try:
            with torch.no_grad():
                for call in calls:
                    call()
        finally:
            CpuKernel.running_since = None

    @staticmethod
    def run_in_turn(kernels: Sequence["CpuKernel"]) -> None:
        """Call kernels that all have `draws_ahead`, with the same result as one by one.

        All their numbers are drawn first. Between two updates, torch's code would have left the cache.
        """
        jobs = [kernel.load()[len(kernel._draws) :] for kernel in kernels]
        drawn = [[(place.numpy(), draw().numpy()) for draw, place in kernel._draws] for kernel in kernels]
        for calls, numbers in zip(jobs, drawn, strict=True):
            for place, values in numbers:
                place[...] = values
            for call in calls:
                call()

    def _tensor(self, view: View) -> Tensor:
        memory = self._shared if view.storage.tensor is None else view.storage.tensor
        start = self.source.offsets.get(view.storage, 0) // view.dtype.itemsize + view.offset
        return torch.empty(0, dtype=view.dtype).set_(memory.untyped_storage(), start, view.shape, view.strides)

    def _host_call(self, call: HostCall) -> Callable[[], None]:
        function = call.bound(self._tensor)
        places = {view: self._tensor(view) for view in call.results if view}

        def run() -> None:
            for view, result in call.checked(function()):
                places[view].copy_(result)

        return run if places else function

    def _job(self, stages: Sequence[Stage]) -> Callable[[], None]:
        """A call that runs these stages in turn, without the GIL. The arrays are runtime.cpp's structures."""
        dealt = [_deal(stage, self._threads) for stage in stages]
        tasks = [task for stage in dealt for task in stage]
        pieces = np.array([(self._functions[fusion], *rest) for task in tasks for fusion, *rest in task], np.uint64)
        arrays = [pieces, _ranges(tasks), _ranges(dealt)]
        threads = min(self._threads, max(map(len, dealt)))
        fields = [len(stages), self._table.ctypes.data, self.source.scratch_bytes, threads]
        arrays.append(np.array([*(array.ctypes.data for array in arrays), *fields], np.uint64))
        run_job, fault, address = self._run_job, self._fault, arrays[-1].ctypes.data

        def run(kept: object = arrays) -> None:
            if not run_job(address):
                raise MemoryError("There is no memory for a compiled kernel's temporaries.")
            if code := fault.value:
                fault.value = 0
                raise _FAULTS[code]

        return run


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _ranges(lists: Sequence[Sequence[object]]) -> np.ndarray:
    """Where each list starts and ends, if they are joined."""
    return np.array(list(itertools.pairwise(itertools.accumulate(map(len, lists), initial=0))), np.uint64)


def _deal(stage: Stage, threads: int) -> list[list[Piece]]:
    """Split a stage into tasks of about equal cost. Each gets the same share of every large fusion."""
    worth = int(sum(fusion.nanoseconds for fusion in stage) / _WORTH_A_TASK)
    count = 1 if threads == 1 else max(1, min(worth, TASKS_PER_THREAD * threads, MAX_TASKS))
    count -= count % threads if count > threads else 0
    tasks: list[list[Piece]] = [[] for _ in range(count)]
    costs = [0.0] * count
    for fusion in sorted(stage, key=lambda fusion: -fusion.nanoseconds):
        parts = min(count, fusion.units) if fusion.nanoseconds > _WORTH_A_TASK else 1
        rows = max(operation.out.shape[axis] for operation, axis in fusion.axes.items()) if fusion.units > 1 else 1
        blocks = max(1, min(rows // BLOCK_ROWS, int(fusion.nanoseconds / _WORTH_A_TASK)))
        lightest = sorted(sorted(range(count), key=costs.__getitem__)[:parts])
        for part, task in enumerate(lightest):
            lo, hi = fusion.units * part // parts, fusion.units * (part + 1) // parts
            tasks[task].append((fusion, lo, hi, math.ceil((hi - lo) / max(1, blocks // parts))))
            costs[task] += fusion.nanoseconds * (hi - lo) / fusion.units
    return [task for task in tasks if task]


def _describe(stage: Stage) -> str:
    operations = [operation for fusion in stage for operation in fusion.axes]
    products = sum(isinstance(each, Call) and each.function == "multiply" for each in operations)
    return f"stage {stage[0].level // 2 + 1}: {products} matrix products, {len(operations) - products} other operations"


def _rehearse(operations: Iterable[Operation]) -> None:
    """Run each of torch's own operators once on zeros, so that a mistraced one is found before training, on a CPU."""

    def zeros(view: View) -> Tensor:
        memory = torch.zeros(view.storage.bytes // view.dtype.itemsize, dtype=view.dtype)
        return memory.as_strided(view.shape, view.strides, view.offset)

    for call in operations:
        if isinstance(call, HostCall) and getattr(call.function, "namespace", None) == "aten" and any(call.results):
            try:
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    results = call.bound(zeros)()
            except (RuntimeError, IndexError, ValueError):  # it refuses zeros, and each real call is checked too
                continue
            list(call.checked(results))


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """Each gets a thread of its own, since a shared pool would not survive a fork."""
    executor = ThreadPoolExecutor(1, "noeira-compiler")
    future = executor.submit(work)
    executor.shutdown(wait=False)
    return future


def _build(text: str, command: list[str]) -> Path:
    def build(folder: Path) -> Path:
        source, library = folder / "source.cpp", folder / "library.so"
        source.write_text(text, encoding="utf-8")
        result = subprocess.run([*command, source, "-o", library], capture_output=True, text=True, errors="replace")
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise RuntimeError(f"{command[0]} failed: {errors[0].strip() if errors else f'status {result.returncode}'}")
        return library

    return cached_library(repr(command) + text, build)


@functools.cache
def _build_runtime(compiler: str, target: Target) -> Future[ctypes.CDLL]:
    """Start to build and load what all kernels share: the threads and the matrix products."""
    files = [(_HERE / name).read_text(encoding="utf-8") for name in ("products.h", "products.cpp", "runtime.cpp")]
    text = "\n".join(files).replace('#include "products.h"', "")
    command = [compiler, *_FLAGS, "-ffp-contract=fast", f"-DLANES={target.lanes}", f"-DVECTORS={target.vectors}"]
    return _in_background(lambda: ctypes.CDLL(str(_build(text, [*command, *target.flags]))))
