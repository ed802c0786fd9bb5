"""The vector instructions that code is built for: the same ones as torch uses on this processor."""

from typing import NamedTuple

import torch


class Target(NamedTuple):
    """`lanes` floats fill a register. A product keeps 6 rows of `vectors` registers of sums."""

    lanes: int
    vectors: int
    flags: tuple[str, ...] = ()

    @property
    def panel(self) -> int:
        """The columns that a product computes at once."""
        return self.lanes * self.vectors


_AVX512 = ("-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma", "-mprefer-vector-width=512")
_TARGETS = {"AVX512": Target(16, 4, _AVX512), "AVX2": Target(8, 2, ("-mavx2", "-mfma"))}


def this_processor() -> Target:
    """Any processor but those two kinds gets 128-bit vectors, which compilers use unasked."""
    return _TARGETS.get(torch.backends.cpu.get_cpu_capability(), Target(4, 2))
