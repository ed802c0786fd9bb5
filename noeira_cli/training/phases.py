"""Where a run's time goes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch


class PhaseTimer:
    """Adds up seconds by phase. A GPU runs behind the host, so there it uses events, read later."""

    def __init__(self, device: torch.device, mark: Callable[[str], Any] = contextlib.nullcontext) -> None:
        """`mark` gives a context manager to put around each phase, for a profiler."""
        self._mark = mark
        self._on_gpu = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._pending: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Charge the block to `name`."""
        if self._on_gpu:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            with self._mark(name):
                yield
            end.record()
            self._pending.append((name, start, end))
        else:
            began = time.perf_counter()
            with self._mark(name):
                yield
            self._seconds[name] += time.perf_counter() - began

    def seconds(self) -> dict[str, float]:
        """The totals so far. It waits for the device."""
        for name, start, end in self._pending:
            end.synchronize()
            self._seconds[name] += start.elapsed_time(end) / 1000
        self._pending.clear()
        return dict(self._seconds)
