"""How many CPU threads a process uses."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from noeira_cli.envs.physics.simulations import thread_count, using_threads
from noeira_cli.hardware import cgroups

MAX_DEFAULT_THREADS = 8
"""More threads than this only slow a 256-wide network down. Physics has no such limit."""
_PHYSICS_THREADS = "NOEIRA_PHYSICS_THREADS"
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


def physics_share(processes: int) -> int:
    """As `share`, for native physics."""
    if "OMP_NUM_THREADS" in os.environ:
        return max(1, int(os.environ.get(_PHYSICS_THREADS, torch.get_num_threads())) // processes)
    return max(1, usable_cores() // processes)


def physics_cores() -> int:
    """The cores that native physics has: those of the run that is being built, or else all of this process's."""
    return thread_count(lambda: physics_share(1))


def environment(threads: int, physics: int) -> dict[str, str]:
    """The variables that give a child process these shares."""
    return {"OMP_NUM_THREADS": str(threads), _PHYSICS_THREADS: str(physics)}


@contextmanager
def limited_to(threads: int, physics: int | None = None) -> Iterator[None]:
    """Within the block, torch uses this many threads. So does native physics, unless it is given its own number."""
    before = torch.get_num_threads()
    if threads != before:
        torch.set_num_threads(threads)
    try:
        with using_threads(physics or threads):
            yield
    finally:
        if threads != before:
            torch.set_num_threads(before)
