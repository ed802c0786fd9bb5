"""How many CPU threads a process uses, and how they share the cores with other programs."""

import ctypes
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import psutil
import torch

from noeira_cli.system import cgroups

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


INTERVAL = 0.2
"""The seconds between two looks at the cores."""
_TOLERATED = 0.35  # of a core, which is more than the error of the system's counters over one interval


def others_seconds(cores: set[int]) -> float:
    """A clock of the time that these cores spend on other processes."""
    times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
    return sum(each.user + each.nice + each.system for each in times) - time.process_time()


@contextmanager
def _sleeping_team(size: int, start_team: Callable[..., None]) -> Iterator[None]:
    """OpenMP keeps a team's threads until the thread that started it ends."""
    with ThreadPoolExecutor(1, "noeira-team") as starter:
        starter.submit(start_team, ctypes.CDLL(None).getpid, None, size, 0)  # any harmless function serves as its work
        yield


def _watch(threads: int, start_team: Callable[..., None], ended: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    spare = max(0, len(cores) - threads)

    def next_interval_is_crowded() -> bool:
        began, before = time.monotonic(), others_seconds(cores)
        if ended.wait(INTERVAL):
            return False
        return (others_seconds(cores) - before) / (time.monotonic() - began) > spare + _TOLERATED

    while not ended.is_set():
        if next_interval_is_crowded():
            with _sleeping_team(spare + 2, start_team):  # OpenMP does not count the thread that starts it
                while next_interval_is_crowded():
                    pass


@contextmanager
def sharing_cores(threads: int) -> Iterator[None]:
    """Within the block, torch's `threads` threads spin only while there is a free core for each."""
    start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if threads == 1 or start_team is None or not hasattr(os, "sched_getaffinity"):
        yield
        return
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, start_team, ended), name="noeira-cores", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


_threads: ContextVar[int | None] = ContextVar("physics threads", default=None)


def thread_count(otherwise: Callable[[], int] = torch.get_num_threads) -> int:
    """How many threads native physics gets. Outside `using_threads`, `otherwise` says."""
    return _threads.get() or otherwise()


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Simulations that are built within the block have this many threads."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)
