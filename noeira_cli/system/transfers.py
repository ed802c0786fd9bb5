"""Copies between the host and a GPU that do not block the host, through pinned memory."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

_ALIGNMENT = 256
"""Compiled kernels copy an input whose address is not aligned."""


class Upload:
    """Several tensors that go to the GPU in one copy. Kernels may read `on_device`, but never write it."""

    def __init__(self, like: Mapping[str, Any], device: torch.device) -> None:
        """`like` gives each tensor's name, shape and dtype. An entry may be a dict of observation groups."""
        tensors, structure = tree_flatten(dict(like))
        *starts, size = accumulate((-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors), initial=0)
        self._source = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._target = torch.zeros(size, dtype=torch.uint8, device=device)

        def views(packed: Tensor) -> dict[str, Any]:
            parts = zip(tensors, starts, strict=True)
            return structure.unflatten([packed[at : at + t.nbytes].view(t.dtype).view(t.shape) for t, at in parts])

        self.on_host, self.on_device = views(self._source), views(self._target)

    def send(self, values: Mapping[str, Any]) -> None:
        """Write `values` into `on_host`, and `start`."""
        for name, value in values.items():
            tree_map(Tensor.copy_, self.on_host[name], value)
        self.start()

    def start(self) -> None:
        """Queue the copy. Wait for a `Download` before writing `on_host` again, so that this copy has left it."""
        self._target.copy_(self._source, non_blocking=True)


class Download:
    """One tensor on the GPU, brought to the host without waiting for work that is queued later."""

    def __init__(self, source: Tensor) -> None:
        self._source, self._arrived = source, torch.cuda.Event()
        self.on_host = torch.zeros(source.shape, dtype=source.dtype, pin_memory=True)

    def start(self) -> None:
        """Queue the copy."""
        self.on_host.copy_(self._source, non_blocking=True)
        self._arrived.record()

    def wait(self) -> Tensor:
        """Wait for the copy, and return the values as they were at `start`. The next download overwrites them."""
        self._arrived.synchronize()
        return self.on_host
