"""Gives each environment global random generators of its own.

An environment that draws from NumPy's, Python's or torch's global generator then repeats itself from its seed,
whichever other environments share its process.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


def _torch_generator() -> Any:
    """Torch's global generator, or None in a worker that has not imported torch."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Put the process's own generators back after the block."""
    of_numpy, of_python, torch_generator = get_bit_generator(), random.getstate(), _torch_generator()
    of_torch = torch_generator.get_state() if torch_generator else None
    try:
        yield
    finally:
        set_bit_generator(of_numpy)
        random.setstate(of_python)
        if torch_generator:
            torch_generator.set_state(of_torch)


class OwnGenerators:
    """Inside its `with` block, the global generators are this environment's."""

    def __init__(self) -> None:
        self._of_numpy = np.random.MT19937(0)

    def seed(self, seed: int) -> None:
        """Start all three afresh."""
        set_bit_generator(self._of_numpy)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        self._next_torch_seed = seed
        self._keep_pythons()

    def _keep_pythons(self) -> None:
        """Save Python's generator, and the number that it would give next. A spare normal variate is dropped."""
        self._of_python = (*random.getstate()[:2], None)
        self._next_if_unused = random.random()

    def __enter__(self) -> None:
        set_bit_generator(self._of_numpy)
        random.setstate(self._of_python)
        self._next_torch_seed += 1
        if torch_generator := _torch_generator():
            torch_generator.manual_seed(self._next_torch_seed)

    def __exit__(self, *_: object) -> None:
        if random.random() != self._next_if_unused:  # saving takes as long as a small environment's step
            self._keep_pythons()
