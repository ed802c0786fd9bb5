"""Compiles a traced program with Inductor."""

import functools
import os
import shutil
import subprocess
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from noeira_cli.kernels import cache
from noeira_cli.kernels.trace import Program
from noeira_cli.kernels.unlocked import UnlockedKernel
from noeira_cli.networks import replicas
from noeira_cli.paths import cache_dir

# Torch's own generator, not Inductor's: a compiled kernel then draws the numbers an eager one does.
_OPTIONS: dict[str, Any] = {"fallback_random": True}
if torch.__version__ < "2.13":  # these passes would change the order of the draws
    _OPTIONS |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}

# Tuning at compile time would allocate a copy of every input, the replay included. The first call tunes instead.
_GPU_OPTIONS: dict[str, Any] = {"triton.autotune_at_compile_time": False}
if torch.__version__ < "2.13":  # this pass fails an assertion on the `_foreach_` operators that Adam uses
    _GPU_OPTIONS["loop_ordering_after_fusion"] = False

PYTHON_HEADER_FIX = f"Run: sudo apt-get install python{sysconfig.get_python_version()}-dev"


@functools.cache
def _working_compiler(name: str) -> str | None:
    path = shutil.which(name)
    if path is None:
        return None
    try:
        probe = subprocess.run([path, "-x", "c++", "-fsyntax-only", "-"], input=b"int x;", capture_output=True)
    except OSError:
        return None
    return path if probe.returncode == 0 else None


def find_compiler() -> str | None:
    """The C++ compiler that Inductor would use, if it works."""
    return _working_compiler(os.environ.get("CXX") or "g++")


def find_python_header() -> Path | None:
    """Python.h, if it is installed. Triton builds its launcher against it, so a GPU cannot compile without it."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does, for Debian
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    return header if header.is_file() else None


def missing_tool(device: torch.device) -> str | None:
    """Return a message that names the missing compiler or header and its fix, or None if the device can compile."""
    if find_compiler() is None:
        return "No C++ compiler was found, so the kernels are not compiled, and run about half as fast. Install g++."
    if device.type == "cuda" and find_python_header() is None:
        return f"Python.h was not found, so Triton cannot compile the kernels. {PYTHON_HEADER_FIX}"
    return None


def _options(mode: str) -> dict[str, Any]:
    """Return Inductor's options for a `torch.compile` mode, without CUDA graphs: noeira captures kernels itself."""
    from torch._inductor import list_mode_options

    if mode == "profiled":  # each generated loop and matrix product then shows up in torch's profiler
        return _OPTIONS | {"cpp.enable_kernel_profile": True}
    return _OPTIONS | {key: value for key, value in list_mode_options(mode).items() if "cudagraphs" not in key}


def compile_program(program: Program, mode: str = "default") -> Callable[[], Any]:
    """Compile `program`, or load it from the cache. Its graph may be modified, so do not use it again."""
    return _for_cpu(program, mode) if program.tensors[0].is_cpu else for_gpu(program, mode)


def for_gpu(program: Program, mode: str = "default") -> Callable[[], Any]:
    """Compile to GPU functions launched from Python. That needs no CUDA toolkit, and a CUDA graph removes the overhead.

    Nothing here is particular to CUDA, so the tests also run it on CPU tensors.
    """
    from torch._inductor import standalone_compile

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir("inductor"))
    inputs: list[Any] = list(program.tensors)
    options = {"config_patches": _options(mode) | _GPU_OPTIONS}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # torch warns of its internals, and advises TF32
        # Unlike `torch._inductor.compile`, this goes through Inductor's cache of whole graphs.
        compiled = standalone_compile(program.graph, inputs, dynamic_shapes="from_example_inputs", options=options)
    return torch.no_grad()(functools.partial(compiled, *program.tensors))


def _for_cpu(program: Program, mode: str) -> Callable[[], Any]:
    """Compile the whole program to one shared library, with no guards and no Python between its operations."""
    from noeira_cli.kernels import dense

    # Small loops stay on one thread. A thread that was woken spins for a while, on a core that the physics needs.
    options = _options(mode) | {"cpp.min_chunk_size": 4096}
    compiler = find_compiler()
    if compiler and dense.load(compiler):
        dense.fuse(program.graph)
        options |= dense.inductor_options()

    def build(folder: Path) -> Path:
        from torch._inductor import aot_compile

        library = folder / "kernel.so"
        output = {"aot_inductor.output_path": str(library)}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # torch warns of its own internals
            aot_compile(program.graph, tuple(program.tensors), options=options | output)
        return library

    path = cache.library(_cache_key(program, options), build)
    if replicas.count() > 1:
        return UnlockedKernel(path, program.tensors)
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1)
    return functools.partial(runner.run, program.tensors)


def _cache_key(program: Program, options: dict[str, Any]) -> str:
    """Return the cache key's text: everything that the generated code depends on."""
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in program.tensors]
    attributes = [getattr(program.graph, str(node.target)) for node in program.graph.graph.find_nodes(op="get_attr")]
    constants = [(value.dtype, value.tolist()) if isinstance(value, Tensor) else value for value in attributes]
    modes = (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())
    return repr((program.graph.code, layouts, constants, options, modes))
