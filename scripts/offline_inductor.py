"""Lets Inductor and Triton compile for an H100 on a machine with no GPU. Nothing that they make is run.

Shape padding is off, since Inductor decides it by timing real products.
"""

import contextlib
import ctypes
import importlib
import os
import subprocess
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.utils._triton
import triton
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget

from noeira_cli.kernels.runner import with_inductor
from noeira_cli.kernels.trace import Program

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=64 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)
# Indexing even a fake CUDA tensor switches device, which a CPU-only torch has no code for.
_DEVICE_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
static c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> guard;
static c10::impl::DeviceGuardImplRegistrar registrar(c10::DeviceType::CUDA, &guard);
"""


class Build(NamedTuple):
    """What Inductor made of one program."""

    source: str
    """The Python module that holds the Triton kernels, and launches them."""
    binaries: list[bytes]
    """For each Triton kernel, its cubin."""
    tuned_while_compiling: bool
    """Whether Inductor would have run the kernels as it compiled, on copies of the program's tensors."""


def pretend_h100() -> None:
    """Answer the questions that the compilers ask of a driver. Call it once, before Inductor is imported."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if torch.version.cuda is None:
        root = Path(torch.__file__).parent
        with tempfile.TemporaryDirectory() as folder:
            command = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC", f"-I{root}/include"]
            command += ["-x", "c++", "-", f"-L{root}/lib", "-lc10", "-o", f"{folder}/guard.so"]
            subprocess.run(command, input=_DEVICE_GUARD, text=True, check=True)
            ctypes.CDLL(f"{folder}/guard.so")
    target = GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: target, get_current_device=int))
    torch.utils._triton.has_triton = lambda: True
    torch._C._cuda_getCurrentRawStream = None  # the generated module imports it
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_properties = lambda device=None: H100

    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.runtime import triton_helpers

    CudaInterface.current_device = staticmethod(torch.cuda.current_device)
    CudaInterface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.Worker.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    triton_helpers.set_driver_to_gpu = lambda: None


def build(program: Program, with_binaries: bool = True) -> Build:
    """Compile a program that was traced on the CPU as noeira does on a GPU. Autograd needs a real device to trace."""
    from torch._inductor import config
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner, StaticTritonCompileResult

    sources: list[str] = []
    binaries: list[bytes] = []

    def compile_without_loading(kernel: Any, *_: Any, **__: Any) -> None:
        if with_binaries:
            binaries.append(kernel._precompile_config(kernel.configs[0]).kernel.asm["cubin"])

    with (
        _on_fake_gpu(program) as fake,
        _constants_on_cpu(),
        config.patch(shape_padding=False, fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(GraphLowering, "save_output_code", sources.append),
        mock.patch.object(CachingAutotuner, "precompile", compile_without_loading),
        mock.patch.object(StaticTritonCompileResult, "can_statically_launch", return_value=None),
        mock.patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block") as tuning,
    ):
        with_inductor(fake)
    return Build(sources[-1], binaries, tuning.called)


def _moved(values: Any, device: torch.device) -> Any:
    return fx.node.map_aggregate(values, lambda value: device if isinstance(value, torch.device) else value)


@contextlib.contextmanager
def _on_fake_gpu(program: Program) -> Iterator[Program]:
    for node in program.graph.graph.nodes:
        node.args, node.kwargs, node.meta = _moved(node.args, CUDA), _moved(node.kwargs, CUDA), {}
    program.graph.recompile()
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        tensors = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=CUDA) for t in program.tensors]
    # Inductor makes a mode of its own for real inputs, and fake ones must belong to it.
    with mock.patch.object(importlib.import_module("torch._inductor.standalone_compile"), "FakeTensorMode") as factory:
        factory.return_value = mode
        yield Program(program.graph, tensors)


def _constants_on_cpu() -> contextlib.AbstractContextManager[Any]:
    """Inductor folds constants by computing them."""
    from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
            return function(*_moved(args, CPU), **_moved(kwargs or {}, CPU))

    fold = UniformValueConstantFolder.run

    def fold_on_cpu(folder: Any) -> Any:
        with OnCpu():
            return fold(folder)

    return mock.patch.object(UniformValueConstantFolder, "run", fold_on_cpu)
