"""Keeps Python's garbage collector from running where it would do harm, or only take time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """No collection starts within the block, in any thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def importing_torch() -> Iterator[None]:
    """Around a command's heavy imports. What they make lasts for good, and searching it would double their time."""
    is_first = "torch" not in sys.modules
    with collector_paused():
        yield
        if is_first:
            gc.freeze()
