"""Chooses a device, says why, and sets torch up for it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from noeira_cli.errors import UsageError
from noeira_cli.hardware.gpu_faults import Fault, torch_faults

CPU = torch.device("cpu")


def choose(setting: str, local_rank: int = 0) -> tuple[torch.device, str, list[Fault]]:
    """Return the device, the reason for choosing it, and the faults if a GPU is present but unusable.

    A machine's ranks take one GPU each, counting up from the one that the setting names.
    """
    if setting == "cpu":
        return CPU, "as asked", []
    if faults := torch_faults():
        if setting != "auto":
            causes = " ".join(f"{fault.cause}. {fault.fix}." for fault in faults)
            raise UsageError(f"device={setting} cannot be used: {causes} Or use device=cpu.")
        reason = f"chosen by device=auto: {faults[0].cause}"
        return CPU, reason, [fault for fault in faults if fault.kind != "no_gpu"]
    index, count = int(setting.partition(":")[2] or 0) + local_rank, torch.cuda.device_count()
    if index >= count and local_rank:
        raise UsageError(f"Each rank needs a GPU of its own, and torch sees {count}. Use fewer, or device=cpu.")
    if index >= count:
        raise UsageError(f"device={setting} does not exist: torch sees cuda:0 to cuda:{count - 1}.")
    name = torch.cuda.get_device_name(index)
    return torch.device("cuda", index), f"chosen by device=auto: found {name}" if setting == "auto" else name, []


@contextmanager
def configured(device: torch.device, deterministic: bool, tf32: bool) -> Iterator[None]:
    """Within the block, make `device` the current one and apply torch's numeric settings."""
    with ExitStack() as stack:
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if device.type == "cuda" and tf32:
            # For the whole run, not around the updates: cuBLAS reads it at each call, which tracing does not record.
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "allow_tf32", matmul.fp32_precision == "tf32")
            matmul.allow_tf32 = True
        yield
