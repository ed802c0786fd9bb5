"""A program that is generated as Triton, and bound to its tensors."""

import contextvars
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from noeira_cli.kernels.compiler import cached_path, write_cached
from noeira_cli.kernels.gpu.builder import GpuBuilder, inlined
from noeira_cli.kernels.gpu.source import Function, Source
from noeira_cli.kernels.plan.lowering import lower
from noeira_cli.kernels.plan.operations import HostCall
from noeira_cli.kernels.plan.tiles import Tiling, launches
from noeira_cli.kernels.plan.views import Storage, View, place
from noeira_cli.kernels.trace import Program
from noeira_cli.system.files import cache_dir
from noeira_cli.system.processes import collector_paused

TILING = Tiling()
"""The one that runs use."""
_ALIGNMENT = 16


def generate(program: Program, tiling: Tiling) -> Source:
    """Plan a program and write it, with no need of a GPU or of Triton."""
    steps = launches(inlined(lower(program, GpuBuilder(tiling))), tiling)
    return Source(steps, tiling, torch.backends.cuda.matmul.allow_tf32)


def load(source: Source) -> dict[str, Any]:
    """Run the module, and return its names. Triton reads a function's text from its file, so it has one."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir("triton")))
    text = source.text.encode()
    path = cached_path(source.text, ".py")
    if not (os.access(path, os.R_OK) and path.read_bytes() == text):
        write_cached(path, text)
    names: dict[str, Any] = {"__name__": "generated"}
    exec(compile(text, path, "exec"), names)
    return names


def build(functions: list[tuple[Any, Function, list[Tensor]]]) -> None:
    """Compile Triton's functions side by side, or load them from its cache."""
    import triton

    def side_by_side() -> None:
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            for jitted, function, tensors in functions:
                jitted.warmup(*tensors, grid=(function.programs,), **function.options)

    # Before Python 3.11.8, `ast.parse` fails if a finaliser lets another thread parse in the middle of it.
    with collector_paused():
        contextvars.copy_context().run(side_by_side)  # after a failure, the mode would stay on


def launch(jitted: Any, function: Function, tensors: list[Tensor]) -> None:
    """Queue one function on the current stream."""
    jitted[(function.programs,)](*tensors, **function.options)


class TritonKernel:
    """Launches from Python, so it is meant to be captured. Like a CUDA graph, it holds its tensors' addresses.

    No program waits for another and none uses atomics, so its own results repeat bit for bit.
    """

    def __init__(self, program: Program, tiling: Tiling | None = None) -> None:
        self.source, device = generate(program, tiling or TILING), program.tensors[0].device
        uses = [
            [view.storage for view, _ in step.accesses]
            if isinstance(step, HostCall)
            else [storage for storage, _ in step.pointers]
            for step in self.source.steps
        ]
        offsets, size = place([[storage for storage in used if storage.tensor is None] for used in uses])
        self.temporaries = torch.zeros(size, dtype=torch.uint8, device=device)
        self._memory = {storage: self.temporaries[start : start + storage.bytes] for storage, start in offsets.items()}
        for storage in (storage for used in uses for storage in used):
            if storage.tensor is not None:  # a constant that was made on the host is copied over once
                self._memory[storage] = _bytes(storage.tensor).to(device)
        self._jitted = load(self.source)
        functions = (step for step in self.source.steps if isinstance(step, Function))
        build([(self._jitted[each.name], each, _pointers(each, self._memory)) for each in functions])

    @torch.no_grad()
    def __call__(self) -> None:
        memory = dict(self._memory)
        for step in self.source.steps:
            if isinstance(step, Function):
                launch(self._jitted[step.name], step, _pointers(step, memory))
            else:
                _call(step, memory)


def _bytes(tensor: Tensor) -> Tensor:
    """All of its storage."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((count,), (1,), 0).view(torch.uint8)


def _typed(memory: Tensor, dtype: torch.dtype) -> Tensor:
    return memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)


def _pointers(function: Function, memory: dict[Storage, Tensor]) -> list[Tensor]:
    return [_typed(memory[each], torch.uint8 if dtype == torch.bool else dtype) for each, dtype in function.pointers]


def _call(call: HostCall, memory: dict[Storage, Tensor]) -> None:
    """Have torch run an operator. A result that has the traced layout is read where it lies, which saves a launch."""

    def tensor(view: View) -> Tensor:
        typed = _typed(memory[view.storage], view.dtype)
        return typed.as_strided(view.shape, view.strides, int(typed.storage_offset()) + view.offset)

    taken = {memory[view.storage].untyped_storage()._cdata for view, _ in call.accesses}
    for view, result in call.checked(call.bound(tensor)()):
        own = result.untyped_storage()
        fresh = own._cdata not in taken and own.nbytes() >= view.storage.bytes and not own.data_ptr() % _ALIGNMENT
        if fresh and View.of(result, view.storage) == view and result.device == memory[view.storage].device:
            memory[view.storage] = _bytes(result)
            taken.add(own._cdata)
        else:
            tensor(view).copy_(result)
