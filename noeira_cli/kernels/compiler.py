"""Finds the tools that compiling needs, and compiles a traced program with Inductor."""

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

from noeira_cli.kernels.trace import Program
from noeira_cli.system.paths import cache_dir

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
    """The C++ compiler, `CXX` or else g++, if it works."""
    return _working_compiler(os.environ.get("CXX") or "g++")


def find_python_header() -> Path | None:
    """Python.h, if it is installed. Triton builds its launcher against it, so a GPU cannot compile without it."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does, for Debian
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    return header if header.is_file() else None


def missing_tool(device: torch.device) -> str | None:
    """Return a message that names the missing compiler or header and its fix, or None if the device can compile."""
    if find_compiler() is None:
        return (
            "No C++ compiler was found, so the kernels are not compiled, and run several times as slowly. Install g++."
        )
    if device.type == "cuda" and find_python_header() is None:
        return f"Python.h was not found, so Triton cannot compile the kernels. {PYTHON_HEADER_FIX}"
    return None


def _options(mode: str) -> dict[str, Any]:
    """Return Inductor's options for a `torch.compile` mode, without CUDA graphs: noeira captures kernels itself."""
    from torch._inductor import list_mode_options

    return _OPTIONS | {key: value for key, value in list_mode_options(mode).items() if "cudagraphs" not in key}


def with_inductor(program: Program, mode: str = "default") -> Callable[[], Any]:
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
