"""Holds a task's own code to the rules for its buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from noeira_cli.envs.task import Task
from noeira_cli.errors import UsageError
from noeira_cli.observations import leading


@contextmanager
def fixed_buffers(task: Task) -> Iterator[None]:
    """Let a task write `self.x = new`: the value is copied into the original buffer, whose address kernels hold."""
    before = [(module._buffers, name, tensor) for module in task.modules() for name, tensor in module._buffers.items()]
    try:
        yield
    except BaseException:  # a run goes on after a failed capture, whose new tensors hold no values
        for buffers, name, old in before:
            buffers[name] = old
        raise
    rebound = [
        (buffers, name, old, new.clone())
        for buffers, name, old in before
        if old is not None and (new := buffers[name]) is not None and new is not old
    ]
    for buffers, name, old, new in rebound:
        if new.shape != old.shape or (new.is_floating_point() and not old.is_floating_point()):
            raise UsageError(
                f"{type(task).__name__} replaced its buffer {name!r} ({old.dtype}, shape {list(old.shape)}) with "
                f"{new.dtype}, shape {list(new.shape)}. Register it with the shape and dtype that it keeps."
            )
        buffers[name] = old.copy_(new)


@contextmanager
def changing_only(task: Task, mask: Tensor) -> Iterator[None]:
    """After the block, undo what it wrote to the rows outside `mask` of the buffers that have one for each copy."""
    own = [buffer for buffer in task.buffers() if buffer.shape[:1] == mask.shape]
    before = [(buffer, buffer.clone(), buffer.is_inference() or buffer._version) for buffer in own]
    with fixed_buffers(task):
        yield
    for buffer, old, writes in before:
        if buffer.is_inference() or buffer._version != writes:  # torch counts the writes to any other tensor
            buffer.copy_(torch.where(leading(mask, buffer), buffer, old))
