"""Tells apart the reasons why a GPU goes unused, and gives the command that fixes each."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from noeira_cli.hardware.driver import DEFAULT_BUILD, Driver, fitting_torch, nvidia_driver

_PCI = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Fault:
    """A problem with the machine's setup. `kind` is an identifier for scripts; `cause` and `fix` are for people."""

    kind: str
    cause: str
    fix: str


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
