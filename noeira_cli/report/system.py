"""How busy the machine is, for the dashboard."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any


class SystemGauge:
    """This process's CPU use and memory, and its GPU's through NVML, which makes no CUDA call."""

    def __init__(self, gpu_uuid: str | None = None) -> None:
        self._then, self._text = (time.monotonic(), time.process_time()), ""
        self._gpu: Any = None
        if gpu_uuid is not None:
            with contextlib.suppress(Exception):  # no library, or a driver that lacks the call
                import pynvml

                pynvml.nvmlInit()
                self._nvml, self._gpu = pynvml, pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid)

    def __call__(self) -> str:
        now = time.monotonic(), time.process_time()
        if now[0] - self._then[0] >= 1 or not self._text:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            busy = (now[1] - self._then[1]) / max(now[0] - self._then[0], 1e-3) / cores
            self._then = now
            self._text = "  ".join(filter(None, [self._gpu_use(), f"CPU {min(busy, 1):.0%} of {cores} cores", _ram()]))
        return self._text

    def _gpu_use(self) -> str:
        if self._gpu is None:
            return ""
        parts = ["GPU"]
        with contextlib.suppress(self._nvml.NVMLError):
            parts.append(f"{self._nvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu}%")
        with contextlib.suppress(self._nvml.NVMLError):
            memory = self._nvml.nvmlDeviceGetMemoryInfo(self._gpu)
            parts.append(f"{memory.used / 1e9:.1f}/{memory.total / 1e9:.0f} GB")
        return " ".join(parts)


def _ram() -> str:
    statm, page = Path("/proc/self/statm"), os.sysconf("SC_PAGE_SIZE")
    if not statm.exists():
        return ""
    return f"RAM {int(statm.read_text().split()[1]) * page / 1e9:.1f}/{os.sysconf('SC_PHYS_PAGES') * page / 1e9:.0f} GB"
