"""Compiled libraries on disk, keyed by everything that went into them."""

import functools
import hashlib
import os
import platform
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

import torch

from noeira_cli.system.paths import cache_dir


def library(source: str, build: Callable[[Path], Path]) -> Path:
    """Return the path of the cached library for `source`. On a miss, `build` makes it in a scratch folder."""
    key = hashlib.sha256(f"{_machine()}\n{source}".encode()).hexdigest()[:32]
    folder = cache_dir("kernels")
    shared, own = folder / f"{key}.so", folder / f"{key}-{os.getuid()}.so"
    for path in (shared, own):
        if _is_whole(path):
            return path
    with tempfile.TemporaryDirectory() as scratch:
        content = build(Path(scratch)).read_bytes()
    try:
        return _keep(shared, content)
    except PermissionError:  # in a folder with the sticky bit, only its owner may replace a file
        return _keep(own, content)


def write(path: Path, data: bytes) -> None:
    """Replace a cached file atomically, since other runs may be writing or reading it. Its mode follows the umask."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        scratch.write_bytes(data)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _is_whole(path: Path) -> bool:
    """Whether a library can be read and matches its digest. Loading a damaged one would crash the process."""
    try:
        return path.with_suffix(".sha256").read_bytes() == hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return False


def _keep(path: Path, content: bytes) -> Path:
    write(path, content)
    write(path.with_suffix(".sha256"), hashlib.sha256(content).digest())
    return path


@functools.cache
def _machine() -> str:
    """Describe the CPU and torch for the cache key: code is CPU-specific, and cluster nodes may share a cache."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{torch.__version__} {platform.machine()} {platform.libc_ver()} {capability} {features}"
