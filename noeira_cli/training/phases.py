"""Times the phases of a run, such as acting, physics and updates."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch


class PhaseTimer:
    """Adds up seconds by phase. GPU work is asynchronous, so it is timed with CUDA events that are read later."""

    def __init__(self, device: torch.device, mark: Callable[[str], Any] = contextlib.nullcontext) -> None:
        """`mark` gives a context manager to put around each phase, for a profiler."""
        self._mark = mark
        self._on_gpu = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._pending: list[tuple[str, torch.cuda.Event, torch.cuda.Event, int]] = []

    def phase(self, name: str, host_clock: bool = False) -> contextlib.AbstractContextManager[None]:
        """Add the block's time to the phase `name`. With `host_clock`, use the host's clock even in a GPU run."""
        return self._timed(name, host_clock, 1, self._mark(name))

    def excluded_from(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Subtract the block's time from the enclosing phase `name`."""
        return self._timed(name, False, -1, contextlib.nullcontext())

    @contextlib.contextmanager
    def _timed(self, name: str, host_clock: bool, sign: int, mark: Any) -> Iterator[None]:
        if self._on_gpu and not host_clock:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            with mark:
                yield
            end.record()
            self._pending.append((name, start, end, sign))
        else:
            began = time.perf_counter()
            with mark:
                yield
            self._seconds[name] += sign * (time.perf_counter() - began)

    def seconds(self) -> dict[str, float]:
        """The totals so far. It waits for the device."""
        if self._pending:
            torch.cuda.synchronize()
        for name, start, end, sign in self._pending:
            self._seconds[name] += sign * start.elapsed_time(end) / 1000
        self._pending.clear()
        return dict(self._seconds)
