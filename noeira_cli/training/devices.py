"""Choosing a device, saying why, and tuning the process for it."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from noeira_cli.errors import UsageError

MAX_DEFAULT_THREADS = 8
"""More threads than this only slow a 256-wide network down."""


@dataclass(frozen=True)
class Driver:
    """What nvidia-smi reports. It ignores CUDA_VISIBLE_DEVICES."""

    gpus: list[str]
    version: str
    cuda: str
    error: str = ""


@dataclass(frozen=True)
class Fault:
    """Why torch cannot use a GPU."""

    kind: Literal["no_gpu", "driver_broken", "cpu_only_torch", "hidden_gpu", "driver_too_old", "cuda_failed"]
    cause: str
    fix: str


def nvidia_driver() -> Driver | None:
    """None if no driver is installed."""
    tool = shutil.which("nvidia-smi")
    if tool is None:
        return None
    try:
        banner = subprocess.run([tool], capture_output=True, text=True, timeout=8)
        query = [tool, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        listing = subprocess.run(query, capture_output=True, text=True, timeout=8)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Driver([], "", "", str(error))
    if listing.returncode:
        said = (listing.stdout + listing.stderr).strip()
        return Driver([], "", "", "" if "No devices" in said else said.partition("\n")[0] or "no message")
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.stdout.splitlines() if line.strip()]
    cuda = re.search(r"CUDA(?: UMD)? Version:\s*([\d.]+)", banner.stdout)
    return Driver([row[0] for row in rows], rows[0][-1] if rows else "", cuda[1] if cuda else "")


def gpu_fault() -> Fault | None:
    """None if torch can use a GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    driver, built_for = nvidia_driver(), torch.version.cuda
    if driver is not None and driver.error:
        cause = f"the NVIDIA driver does not answer (nvidia-smi: {driver.error})"
        return Fault("driver_broken", cause, "Reboot, or reinstall the driver: sudo ubuntu-drivers install")
    if driver is None or not driver.gpus:
        build = "" if built_for else f", and torch {torch.__version__} is a CPU-only build"
        fix = "If the machine has one, install its driver; in a container, start it with --gpus all"
        return Fault("no_gpu", f"no NVIDIA GPU was found{build}", fix)

    gpu, major = driver.gpus[0], int(driver.cuda.partition(".")[0] or 12)
    wheels = "cu130" if major >= 13 else "cu126"
    install = f"pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{wheels}"
    if major < 12:
        install = "sudo ubuntu-drivers install, for a driver with CUDA 12 or newer"
    if built_for is None:
        cause = f"torch {torch.__version__} is a CPU-only build, though this machine has a GPU ({gpu})"
        return Fault("cpu_only_torch", cause, f"Run: {install}")
    if driver.cuda and major < int(built_for.partition(".")[0]):
        cause = f"driver {driver.version} (CUDA {driver.cuda}) is too old for this torch, built for CUDA {built_for}"
        return Fault("driver_too_old", cause, f"Upgrade the driver, or run: {install}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.partition(",")[0].strip() not in map(str, range(len(driver.gpus))):
        return Fault("hidden_gpu", f"CUDA_VISIBLE_DEVICES={visible!r} hides {gpu}", "Run: unset CUDA_VISIBLE_DEVICES")
    said = str(caught[0].message).partition("\n")[0] if caught else "it gave no reason"
    return Fault("cuda_failed", f"torch cannot start CUDA on {gpu} ({said})", f"Reboot, or run: {install}")


def choose(setting: str) -> tuple[torch.device, str, Fault | None]:
    """The device, why it was taken, and the fault if a GPU is present but had to be passed over."""
    if setting == "cpu":
        return torch.device("cpu"), "as asked", None
    fault = gpu_fault()
    if fault is not None:
        if setting != "auto":
            raise UsageError(f"device={setting} cannot be used: {fault.cause}. {fault.fix}. Or use device=cpu.")
        return torch.device("cpu"), f"chosen by device=auto: {fault.cause}", None if fault.kind == "no_gpu" else fault
    index, count = int(setting.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise UsageError(f"device={setting} does not exist: torch sees cuda:0 to cuda:{count - 1}.")
    name = torch.cuda.get_device_name(index)
    return torch.device("cuda", index), f"chosen by device=auto: found {name}" if setting == "auto" else name, None


@contextmanager
def tuned(device: torch.device, threads: int | None, deterministic: bool) -> Iterator[None]:
    """Set the process up for training, and put torch's settings back afterwards."""
    _keep_freed_memory()
    with ExitStack() as stack:
        before = torch.get_num_threads()
        threads = threads or (before if "OMP_NUM_THREADS" in os.environ else min(before, MAX_DEFAULT_THREADS))
        if threads != before:
            torch.set_num_threads(threads)
            stack.callback(torch.set_num_threads, before)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield


def _keep_freed_memory() -> None:
    """By default glibc returns each update's scratch tensors to the system, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)
