"""Stops torch's idle threads from spinning while other programs need the cores.

OpenMP's threads spin for milliseconds between two operators. That is fastest on free cores, and many times slower on
shared ones. Its spin count is fixed when torch loads, but it spins only 100 times while it has more threads than the
process has cores. So a team of sleeping threads switches the spinning off, and changes no result.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import torch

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
