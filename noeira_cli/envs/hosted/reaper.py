"""Ends environment workers that cannot end themselves.

Run as a module, it waits for its parent to end and then kills the workers that are left. That takes a process of its
own: a hung worker may be in native code, where none of its threads or signal handlers runs.
"""

import contextlib
import json
import sys
import time
from collections.abc import Iterable

import psutil

ORPHAN_SECONDS = 3
"""How long a worker whose run is gone gets to close its environments."""


def processes_of(pids: Iterable[int | None]) -> list[psutil.Process]:
    """Those that exist. Each is told apart from a later process that gets its number."""
    found = []
    for pid in filter(None, pids):
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def kill_with_children(workers: Iterable[psutil.Process]) -> None:
    """Kill the workers, and any simulator that they have started."""
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            for process in (worker, *worker.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()


if __name__ == "__main__":
    watched = processes_of(json.loads(sys.stdin.readline()))
    sys.stdin.read()
    time.sleep(ORPHAN_SECONDS)
    kill_with_children(watched)
