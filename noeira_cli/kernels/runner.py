"""Prepares a kernel for an execution mode. The kernel's own code is the same in every mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from noeira_cli.kernels.compiler import compile_program
from noeira_cli.kernels.cpu.kernel import CpuKernel
from noeira_cli.kernels.cpu.lowering import decompositions
from noeira_cli.kernels.trace import trace

Kernel = Callable[[], Any]
"""A function of no arguments, whose state is the parameters and buffers of one module."""


def prepare(owner: nn.Module, function: Kernel, *, compiled: bool = False, mode: str = "default") -> Kernel:
    """Trace `function`, and compile it if `compiled`. The state of `owner` is left unchanged."""
    on_cpu = all(tensor.is_cpu for tensor in owner.buffers())
    program = trace(owner, function, decompositions() if compiled and on_cpu else None)
    return compile_program(program, mode) if compiled else program


def in_turn(kernels: Sequence[Kernel]) -> Kernel:
    """Return one kernel that calls each of these in order."""
    compiled = [kernel for kernel in kernels if isinstance(kernel, CpuKernel) and kernel.draws_ahead]
    if len(compiled) == len(kernels) > 1:
        return functools.partial(CpuKernel.run_in_turn, compiled)

    def run() -> None:
        for kernel in kernels:
            kernel()

    return run


def warm_up(owner: nn.Module, kernel: Kernel, calls: int = 2) -> None:
    """Run the kernel so that libraries set themselves up, then put back all that it changed.

    Buffers that are not persistent, such as the replay's rows, are too large to copy. The loop
    prepares its kernels before it loads or stores any experience, and clears the replay afterwards.
    """
    state = [value for value in owner.state_dict().values() if isinstance(value, torch.Tensor)]
    saved = [tensor.clone() for tensor in state]
    try:
        with torch.random.fork_rng(devices={tensor.device for tensor in state if tensor.is_cuda}):
            for _ in range(calls):
                kernel()
    finally:
        for tensor, before in zip(state, saved, strict=True):
            tensor.copy_(before)
