"""Sums and means over the processes of a data-parallel run. With one process they change nothing.

They are torch's functional collectives, so they can be traced, compiled and captured inside a kernel.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

_group: Any = None
_eager_group: Any = None


@contextmanager
def sharing(group: Any, eager_group: Any = None) -> Iterator[None]:
    """Within the block, the process group `group` holds the replicas. Calls outside a trace use `eager_group`.

    Gloo's worker frees an eager call's tensors with its queue locked, which takes the GIL. So in one group, compiled
    code that held the GIL while it waited to join that queue would deadlock.
    """
    global _group, _eager_group
    import torch.distributed._functional_collectives  # noqa: F401  (it registers them for tracing)

    _group, _eager_group = group, eager_group or group
    try:
        yield
    finally:
        _group = _eager_group = None


def count() -> int:
    """Return the number of replicas."""
    return 1 if _group is None else _group.size()


def total(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor's sum over the replicas, in one exchange. They must share a dtype."""
    if _group is None:
        return tensors
    collectives, joined = torch.ops._c10d_functional, torch.cat([tensor.flatten() for tensor in tensors])
    group = _group if is_fake(joined) else _eager_group
    parts = collectives.wait_tensor(collectives.all_reduce(joined, "sum", group.group_name))
    return [part.view(own.shape) for part, own in zip(parts.split([t.numel() for t in tensors]), tensors, strict=True)]


def average(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor's mean over the replicas."""
    return tensors if _group is None else [tensor / count() for tensor in total(tensors)]


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return average([x])[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return average([gradient])[0]


def mean(x: Tensor) -> Tensor:
    """One tensor's mean over the replicas. Gradients pass through it."""
    return x if _group is None else _Mean.apply(x)
