"""How busy the machine is, for the dashboard."""

import contextlib
import os
import time
from typing import Any

import psutil
import pynvml


class SystemGauge:
    """Reports this process's CPU and memory use, and its GPU's through NVML, which makes no CUDA call."""

    def __init__(self, gpu_uuid: str | None = None) -> None:
        self._then, self._text = (time.monotonic(), time.process_time()), ""
        self._gpu: Any = None
        if gpu_uuid is not None:
            with contextlib.suppress(pynvml.NVMLError):  # no driver, or one that lacks the call
                pynvml.nvmlInit()
                self._gpu = pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid)

    def __call__(self) -> str:
        now = time.monotonic(), time.process_time()
        if now[0] - self._then[0] >= 1 or not self._text:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            busy = (now[1] - self._then[1]) / max(now[0] - self._then[0], 1e-3) / cores
            self._then = now
            ram = f"RAM {psutil.Process().memory_info().rss / 1e9:.1f}/{psutil.virtual_memory().total / 1e9:.0f} GB"
            self._text = f"{self._gpu_use()}  CPU {min(busy, 1):.0%} of {cores} cores  {ram}".strip()
        return self._text

    def _gpu_use(self) -> str:
        if self._gpu is None:
            return ""
        parts = ["GPU"]
        with contextlib.suppress(pynvml.NVMLError):
            parts.append(f"{pynvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu}%")
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._gpu)
            parts.append(f"{memory.used / 1e9:.1f}/{memory.total / 1e9:.0f} GB")
        return " ".join(parts)
