"""Torch calls that would keep a task off the GPU or out of a kernel."""

import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from noeira_cli.checks.finding import Finding, innermost

_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__int__", "__float__", "__index__", "__format__", "__repr__"}
_READS |= {"equal", "allclose", "__contains__"}
_SHAPES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_FACTORIES = {"tensor", "as_tensor", "zeros", "ones", "full", "empty", "arange", "linspace", "eye"}
_FACTORIES |= {"rand", "randn", "randint", "randperm", "normal"}
_PASS_DEVICE = "Pass device=BUFFER.device, or use a *_like function."
_MAKE_ONCE = "Make the tensor once, in __init__, and register it as a buffer."
_FILL = "Use masked_fill_, index_fill_ or fill_."
_SCALE_NOISE = "Write mean + std * torch.randn_like(mean)."
_HARMLESS_ON_A_CPU = (_PASS_DEVICE, _MAKE_ONCE, _FILL, _SCALE_NOISE)


class Watcher(TorchFunctionMode):
    """Inspects each torch call made inside it, and records a finding for each that is at fault."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: dict[tuple[str, str], Finding] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fault := _find_fault(getattr(func, "__name__", ""), args, kwargs):
            frames = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe(1)), lookup_lines=False)
            if where := innermost(frames):
                problem, fix = fault
                finding = Finding(where, problem, fix, gpu_only=fix in _HARMLESS_ON_A_CPU)
                self.findings.setdefault((where, problem), finding)
        return func(*args, **kwargs)


def _find_fault(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str] | None:
    """Return the problem with one torch call and its fix, or None if there is none."""
    if name in ("__bool__", "is_nonzero"):
        return "a branch on a tensor", "Compute both sides and choose with torch.where(condition, a, b)."
    if name in _READS:
        return f"a host read ({name.strip('_')})", "Keep the value as a tensor, and compute with torch functions."
    dynamic = name in _SHAPES or (name == "where" and len(args) + len(kwargs) == 1)
    dynamic |= name == "repeat_interleave" and isinstance(args[-1], Tensor) and "output_size" not in kwargs
    if name in ("__getitem__", "__setitem__"):
        parts = args[1] if isinstance(args[1], tuple) else args[1:2]
        indices = [part for part in parts if isinstance(part, Tensor)]
        assigns_number = name == "__setitem__" and not isinstance(args[2], Tensor)
        fills = assigns_number and len(indices) == 1 and indices[0].dtype == torch.bool
        dynamic = any(index.dtype == torch.bool for index in indices) and not fills
        if any(index.dim() == 0 for index in indices):
            return "a host read (a 0-d tensor as an index)", "Use index_select or gather."
        if not dynamic and any(isinstance(part, list) for part in parts):
            return "a copy from the host (a list as an index)", _MAKE_ONCE
        one_element = sum(isinstance(part, int) for part in parts) == args[0].dim()
        if assigns_number and not (dynamic or fills) and (indices or one_element):
            return "a copy from the host (a number assigned through an index)", _FILL
        name = "indexing with a mask"
    if dynamic:
        return f"a data-dependent shape ({name})", "Work on every row, and choose with torch.where(mask, new, old)."
    if name == "normal" and isinstance(kwargs.get("std", args[1] if len(args) > 1 else None), Tensor):
        return "a host read (torch.normal checks its std)", _SCALE_NOISE
    if name in _FACTORIES and not any(isinstance(argument, Tensor) for argument in args):
        device = kwargs.get("device")
        if device is None or isinstance(device, str):
            return f"a tensor made without a device (torch.{name})", _PASS_DEVICE
    if name in ("tensor", "as_tensor", "new_tensor") and args and not isinstance(args[-1], Tensor):
        return f"a copy from the host ({name})", _MAKE_ONCE
    return None
