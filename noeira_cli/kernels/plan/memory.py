"""Gives each temporary its place in one block of memory."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from noeira_cli.kernels.plan.operations import Operation
from noeira_cli.kernels.plan.views import POSITIONS, Storage

_LINE, _GAP = 64, 320
"""The gap keeps arrays whose size is a power of two from competing for the same sets of a cache."""


def temporaries(operations: Iterable[Operation]) -> list[Storage]:
    """The temporary storages that the operations touch, once each."""
    storages = (view.storage for operation in operations for view, _ in operation.accesses())
    return list(dict.fromkeys(each for each in storages if each.tensor is None and each is not POSITIONS))


def place(uses: Sequence[Sequence[Storage]]) -> tuple[dict[Storage, int], int]:
    """Return an offset for each storage, and the bytes of all. One reuses the place of an equal one that is done."""
    last_use = {storage: time for time, used in enumerate(uses) for storage in used}
    free: dict[int, list[int]] = defaultdict(list)
    offsets: dict[Storage, int] = {}
    end = 0
    for time, used in enumerate(uses):
        for storage in itertools.filterfalse(offsets.__contains__, used):
            if not free[storage.bytes]:
                free[storage.bytes].append(end)
                end += -(-storage.bytes // _LINE) * _LINE + _GAP
            offsets[storage] = free[storage.bytes].pop()
        for storage in dict.fromkeys(used):
            if last_use[storage] == time:
                free[storage.bytes].append(offsets[storage])
    return offsets, end
