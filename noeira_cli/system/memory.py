"""How much memory is free, and how the allocator treats what is freed."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from noeira_cli.system import cgroups

_CGROUP_FILES = {
    2: ("memory.max", "memory.current", ""),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""By the cgroup's version: the files of the limit and the usage, and the prefix in memory.stat."""


def available(device: torch.device) -> int:
    """Return the free bytes on the device. In a container or a Slurm job, that is within its memory limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under the limit of this process's cgroup, and of each one above it."""
    for folder, version in cgroups.folders("memory"):
        with contextlib.suppress(OSError, ValueError):  # a container hides it, or its limit is the word "max"
            yield _room_in(folder, *_CGROUP_FILES[version])


def _room_in(cgroup: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    limit, used = int((cgroup / limit_file).read_text()), 0
    with contextlib.suppress(OSError):  # some sandboxes show the limit alone
        stat = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
        cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))  # it can be dropped
        used = int((cgroup / usage_file).read_text()) - cached
    return max(limit - used, 0)


def keep_freed_memory() -> None:
    """Stop glibc from returning each update's scratch tensors to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)
