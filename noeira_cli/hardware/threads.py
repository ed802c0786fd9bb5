"""How many CPU threads a process uses."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from noeira_cli.hardware import cgroups

MAX_DEFAULT_THREADS = 8
"""More threads than this only slow a 256-wide network down."""
_QUOTA_FILES = {2: ["cpu.max"], 1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores() -> int:
    """The cores that this process may use: by torch's count, its affinity, and its cgroups' quotas rounded up."""
    counts = [torch.get_num_threads(), *([len(os.sched_getaffinity(0))] if hasattr(os, "sched_getaffinity") else [])]
    for folder, version in cgroups.folders("cpu"):
        with suppress(OSError, ValueError):  # a container hides it, or its quota is the word "max"
            quota, period = map(int, " ".join((folder / name).read_text() for name in _QUOTA_FILES[version]).split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def share(processes: int) -> int:
    """Return how many threads each process gets when `processes` of them share this machine."""
    if "OMP_NUM_THREADS" in os.environ:
        return max(1, torch.get_num_threads() // processes)
    return min(max(1, usable_cores() // processes), MAX_DEFAULT_THREADS)


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Within the block, torch and native physics use this many threads."""
    before = torch.get_num_threads()
    if threads != before:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads != before:
            torch.set_num_threads(before)
