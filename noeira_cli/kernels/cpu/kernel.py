"""A program that is compiled for the CPU, and bound to its tensors."""

import ctypes
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import fx

from noeira_cli.kernels.cpu import libraries
from noeira_cli.kernels.cpu.builder import Call, CpuBuilder
from noeira_cli.kernels.cpu.source import Source
from noeira_cli.kernels.cpu.target import this_processor
from noeira_cli.kernels.plan.crossing import checked_results, rehearse
from noeira_cli.kernels.plan.lowering import lower
from noeira_cli.kernels.plan.operations import HostCall
from noeira_cli.kernels.plan.schedule import Group, Stage, schedule
from noeira_cli.kernels.plan.views import View
from noeira_cli.kernels.trace import Program

BLOCK_ROWS = 64
"""The rows that a thread takes through a group at once: enough to repay reading the weights, few enough to cache."""
TASKS_PER_THREAD, MAX_TASKS = 2, 64
_WORTH_A_TASK = 10_000  # nanoseconds
_FAULTS = {1: IndexError("An index is out of range in a compiled kernel."), 2: ZeroDivisionError("integer division")}

Piece = tuple[Group, int, int, int]
"""A range of a group's units, and how many of them are taken at once."""


class CpuKernel:
    """Making one starts the compiler, and `load` or the first call waits for it.

    Its results do not depend on the number of threads, or on which of them does what.
    Like a CUDA graph, it holds its tensors' addresses. With `profiled`, each stage shows in torch's profiler.
    """

    running_since: ClassVar[float | None] = None
    """When the call that is now under way began, by `time.monotonic`."""

    def __init__(self, program: Program, compiler: str, profiled: bool = False) -> None:
        target = this_processor()
        self._runtime = libraries.build_runtime(compiler, target)
        operations = lower(program, CpuBuilder(target))
        rehearse(operations)
        self.steps = schedule(operations)
        self.source = Source(self.steps)
        self._library = libraries.build_kernel(self.source.text, compiler, target)
        self._threads, self._profiled = torch.get_num_threads(), profiled
        self._calls: list[Callable[[], Any]] | None = None
        self._host_calls = [step for step in self.steps if isinstance(step, HostCall)]
        self.draws_ahead = all(call.only_draws() for call in self._host_calls)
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
            self._functions = {group: _address(library[f"group{n}"]) for n, group in enumerate(self.source.groups)}
            self._fault = ctypes.c_int()
            self._shared = torch.zeros(self.source.shared_bytes, dtype=torch.uint8)
            table = [
                ctypes.addressof(self._fault),
                self._shared.data_ptr(),
                *map(_address, (runtime.pack, runtime.multiply)),
            ]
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
            self._draws = [self._bound(call) for call in self._host_calls] if self.draws_ahead else []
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
        drawn = [[(place.numpy(), draw().numpy()) for draw, (place,) in kernel._draws] for kernel in kernels]
        for calls, numbers in zip(jobs, drawn, strict=True):
            for place, values in numbers:
                place[...] = values
            for call in calls:
                call()

    def _tensor(self, view: Any) -> Any:
        if not isinstance(view, View):
            return view
        memory = self._shared if view.storage.tensor is None else view.storage.tensor
        start = self.source.offsets.get(view.storage, 0) // view.dtype.itemsize + view.offset
        return torch.empty(0, dtype=view.dtype).set_(memory.untyped_storage(), start, view.shape, view.strides)

    def _bound(self, call: HostCall) -> tuple[Callable[[], Any], list[Any]]:
        """The call with its real arguments, and the tensors that its results belong in."""
        arguments, keywords = fx.node.map_aggregate((call.arguments, call.keywords), self._tensor)
        return functools.partial(call.function, *arguments, **keywords), [self._tensor(view) for view in call.results]

    def _host_call(self, call: HostCall) -> Callable[[], None]:
        function, places = self._bound(call)
        place_of = dict(zip(call.results, places, strict=True))

        def run() -> None:
            for view, result in checked_results(call, function()):
                place_of[view].copy_(result)

        return run if any(call.results) else function

    def _job(self, stages: Sequence[Stage]) -> Callable[[], None]:
        """A call that runs these stages in turn, without the GIL. The arrays are runtime.cpp's structures."""
        dealt = [_deal(stage, self._threads) for stage in stages]
        tasks = [task for stage in dealt for task in stage]
        pieces = np.array([(self._functions[group], *rest) for task in tasks for group, *rest in task], np.uint64)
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
    """Split a stage into tasks of about equal cost. Each gets the same share of every large group."""
    worth = int(sum(group.nanoseconds for group in stage) / _WORTH_A_TASK)
    count = 1 if threads == 1 else max(1, min(worth, TASKS_PER_THREAD * threads, MAX_TASKS))
    count -= count % threads if count > threads else 0
    tasks: list[list[Piece]] = [[] for _ in range(count)]
    costs = [0.0] * count
    for group in sorted(stage, key=lambda group: -group.nanoseconds):
        parts = min(count, group.units) if group.nanoseconds > _WORTH_A_TASK else 1
        rows = max(operation.out.shape[axis] for operation, axis in group.axes.items()) if group.units > 1 else 1
        blocks = max(1, min(rows // BLOCK_ROWS, int(group.nanoseconds / _WORTH_A_TASK)))
        lightest = sorted(sorted(range(count), key=costs.__getitem__)[:parts])
        for part, task in enumerate(lightest):
            lo, hi = group.units * part // parts, group.units * (part + 1) // parts
            tasks[task].append((group, lo, hi, math.ceil((hi - lo) / max(1, blocks // parts))))
            costs[task] += group.nanoseconds * (hi - lo) / group.units
    return [task for task in tasks if task]


def _describe(stage: Stage) -> str:
    operations = [operation for group in stage for operation in group.axes]
    products = sum(isinstance(each, Call) and each.function == "multiply" for each in operations)
    return f"stage {stage[0].level // 2 + 1}: {products} matrix products, {len(operations) - products} other operations"
