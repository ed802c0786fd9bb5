"""How many CPU threads a process uses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

MAX_DEFAULT_THREADS = 8
"""More threads than this only slow a 256-wide network down."""


def share(processes: int) -> int:
    """Return how many threads each process gets when `processes` of them share this machine."""
    threads = max(1, torch.get_num_threads() // processes)
    return threads if "OMP_NUM_THREADS" in os.environ else min(threads, MAX_DEFAULT_THREADS)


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
