"""Sums, means and maxima over the processes of a data-parallel run. With one process they change nothing.

They are torch's functional collectives, so they can be traced, compiled and captured inside a kernel.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_group: Any = None


@contextmanager
def sharing(group: Any) -> Iterator[None]:
    """Within the block, the process group `group` holds the replicas."""
    global _group
    import torch.distributed._functional_collectives  # noqa: F401  (it registers them for tracing)

    _group = group
    try:
        yield
    finally:
        _group = None


def count() -> int:
    """Return the number of replicas."""
    return 1 if _group is None else _group.size()


def total(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor's sum over the replicas, in one exchange. They must share a dtype."""
    if _group is None:
        return tensors
    collectives, joined = torch.ops._c10d_functional, torch.cat([tensor.flatten() for tensor in tensors])
    parts = collectives.wait_tensor(collectives.all_reduce(joined, "sum", _group.group_name))
    return [part.view(own.shape) for part, own in zip(parts.split([t.numel() for t in tensors]), tensors, strict=True)]


def largest(x: Tensor) -> Tensor:
    """A tensor's maximum over the replicas."""
    collectives = torch.ops._c10d_functional
    return x if _group is None else collectives.wait_tensor(collectives.all_reduce(x, "max", _group.group_name))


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
