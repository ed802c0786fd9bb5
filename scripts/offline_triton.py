"""Builds generated kernels for a card that is not there, by the calls that a run makes. Nothing is launched."""

import re
import subprocess
import tempfile
import types
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from noeira_cli.kernels.gpu.kernel import TritonKernel
from noeira_cli.kernels.plan.tiles import Tiling
from noeira_cli.kernels.trace import Program


class Binary(NamedTuple):
    """What one function needs of a multiprocessor."""

    name: str
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int


def build(program: Program, capability: int, tiling: Tiling | None = None) -> tuple[TritonKernel, list[Binary]]:
    """Compile a program that was traced on the CPU, for sm_`capability`."""
    target, compiled = GPUTarget("cuda", capability, 32), []
    driver = types.SimpleNamespace(
        get_current_target=lambda: target, get_current_device=int, get_current_stream=lambda device: None
    )
    compile_one = triton.compile

    def recording(*arguments: Any, **options: Any) -> Any:
        compiled.append(kernel := compile_one(*arguments, **options))
        return kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.compiler, "compile", recording),
    ):
        kernel = TritonKernel(program, tiling)
    return kernel, [_described(each) for each in compiled]


def _described(kernel: Any) -> Binary:
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.findall(rf"{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
    return Binary(kernel.name, kernel.metadata.num_warps, registers, stack, kernel.metadata.shared)
