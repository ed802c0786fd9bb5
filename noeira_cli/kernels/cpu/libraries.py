"""Builds C++ into shared libraries, side by side and through the cache."""

import ctypes
import functools
import subprocess
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from noeira_cli.kernels import cache
from noeira_cli.kernels.cpu.target import Target

_HERE = Path(__file__).parent
_FLAGS = ["-O2", "-std=c++17", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing", "-w"]
# Without contraction, and without peeling to reach an aligned address, a value's bits never depend on its place.
_KERNEL_FLAGS = ["-ffp-contract=off", "--param=vect-max-peeling-for-alignment=0", "--param=vect-epilogues-nomask=0"]
_KERNEL_FLAGS += ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"]


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """Each gets a thread of its own, since a shared pool would not survive a fork."""
    executor = ThreadPoolExecutor(1, "noeira-compiler")
    future = executor.submit(work)
    executor.shutdown(wait=False)
    return future


def _build(text: str, command: list[str]) -> Path:
    def build(folder: Path) -> Path:
        source, library = folder / "source.cpp", folder / "library.so"
        source.write_text(text, encoding="utf-8")
        result = subprocess.run([*command, source, "-o", library], capture_output=True, text=True, errors="replace")
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise RuntimeError(f"{command[0]} failed: {errors[0].strip() if errors else f'status {result.returncode}'}")
        return library

    return cache.library(repr(command) + text, build)


def build_kernel(text: str, compiler: str, target: Target) -> Future[Path]:
    """Start to build a kernel's source."""
    return _in_background(lambda: _build(text, [compiler, *_FLAGS, *_KERNEL_FLAGS, *target.flags]))


@functools.cache
def build_runtime(compiler: str, target: Target) -> Future[ctypes.CDLL]:
    """Start to build and load what all kernels share: the threads and the matrix products."""
    files = [(_HERE / name).read_text(encoding="utf-8") for name in ("products.h", "products.cpp", "runtime.cpp")]
    text = "\n".join(files).replace('#include "products.h"', "")
    command = [compiler, *_FLAGS, "-ffp-contract=fast", f"-DLANES={target.lanes}", f"-DVECTORS={target.vectors}"]
    return _in_background(lambda: ctypes.CDLL(str(_build(text, [*command, *target.flags]))))
