"""Independent random streams that need no saved state.

Agents and tasks draw from torch's ordinary generator. Before each piece of work that generator is
seeded from the run's seed, the stream's name and a counter, and afterwards it is put back. So one
stream never disturbs another, or the caller, and the counter alone resumes a stream, on any device.
"""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@functools.lru_cache(maxsize=64)
def derive_seed(seed: int, name: str) -> int:
    """Hash `seed` and `name` into a seed that is independent of neighbouring seeds and of other names."""
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    return int.from_bytes(digest[:7], "little")


@contextmanager
def stream(seed: int, name: str, counter: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Draw from the named stream inside the block, on the CPU and on `device`."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    # The CPU generator keeps 32 bits of a seed. Counting up never repeats one; hashing would.
    start = derive_seed(seed, name) + counter
    saved = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(start)
    try:
        yield
    finally:
        for generator, state in zip(generators, saved, strict=True):
            generator.set_state(state)
