"""Chooses a device and sets torch up for it. Where a GPU goes unused, it tells why, and how to mend that."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from noeira_cli.errors import UsageError
from noeira_cli.system.driver import DEFAULT_BUILD, Driver, Fault, fitting_torch, nvidia_driver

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


_PCI = Path("/sys/bus/pci/devices")


def torch_faults() -> list[Fault]:
    """Return the reasons why torch cannot use a GPU, of which there may be several. Empty if it can."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return []
    driver, built_for = nvidia_driver(), torch.version.cuda
    if driver is None or not driver.gpus:
        return [_without_driver(driver)]

    gpu, faults = driver.gpus[0], []
    build = fitting_torch(driver) or DEFAULT_BUILD  # if no build fits, the advice includes upgrading the driver
    install = f"pip install --force-reinstall {build.requirement} --index-url {build.index}"
    if built_for is None:
        cause = f"torch {torch.__version__} is a CPU-only build, though this machine has a GPU ({gpu})"
        faults.append(Fault("cpu_only_torch", cause, f"Run: {install}"))
    if driver.cuda and driver.cuda_major < int((built_for or "12").partition(".")[0]):
        cause = f"driver {driver.version} (CUDA {driver.cuda}) is too old for torch built for CUDA {built_for or 12}"
        other = f", or keep it and run: {install}" if driver.cuda_major >= 12 else ""
        faults.append(Fault("driver_too_old", cause, f"Upgrade it with sudo ubuntu-drivers install{other}"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    first = visible.partition(",")[0].strip()
    if first not in map(str, range(len(driver.gpus))) and not (first.startswith(("GPU-", "MIG-")) and faults):
        cause = f"the GPU ({gpu}) is hidden by CUDA_VISIBLE_DEVICES={visible!r}"
        faults.append(Fault("hidden_gpu", cause, "Run: unset CUDA_VISIBLE_DEVICES"))
    reason = str(caught[0].message).partition("\n")[0] if caught else "it gave no reason"
    cause = f"torch cannot start CUDA on {gpu} ({reason})"
    return faults or [Fault("cuda_failed", cause, f"Reboot, or run: {install}")]


def _without_driver(driver: Driver | None) -> Fault:
    if driver is not None and driver.error:
        cause = f"the NVIDIA driver does not answer ({driver.error})"
        return Fault("driver_broken", cause, "Reboot, or reinstall it with: sudo ubuntu-drivers install")
    if driver is None and any(vendor.read_text().strip() == "0x10de" for vendor in _PCI.glob("*/vendor")):
        fix = "Run sudo ubuntu-drivers install or, for a container, start it with --gpus all"
        return Fault("no_driver", "this machine has NVIDIA hardware, but no driver was found", fix)
    build = "" if torch.version.cuda else f", and torch {torch.__version__} is a CPU-only build"
    return Fault("no_gpu", f"no NVIDIA GPU was found{build}", "GPU training needs an NVIDIA card and its driver")
