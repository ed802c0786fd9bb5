"""Compiled libraries on disk, keyed by everything that went into them."""

import functools
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from noeira_cli.paths import cache_dir


def library(source: str, build: Callable[[Path], Path]) -> Path:
    """Return the path of the cached library for `source`. On a miss, `build` makes it in a scratch folder."""
    key = hashlib.sha256(f"{_machine()}\n{source}".encode()).hexdigest()[:32]
    folder = cache_dir("kernels")
    path = folder / f"{key}.so"
    digest = path.with_suffix(".sha256")
    # Loading a damaged library would crash the process, so it is checked first.
    if path.exists() and digest.exists() and digest.read_bytes() == hashlib.sha256(path.read_bytes()).digest():
        return path
    with tempfile.TemporaryDirectory() as scratch:
        content = build(Path(scratch)).read_bytes()
    for target, data in ((path, content), (digest, hashlib.sha256(content).digest())):
        # Renamed into place, since other runs may be building or loading the same library.
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(data)
        os.replace(file.name, target)
    return path


@functools.cache
def _machine() -> str:
    """Describe the CPU and torch for the cache key: code is CPU-specific, and cluster nodes may share a cache."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{torch.__version__} {platform.machine()} {platform.libc_ver()} {capability} {features}"
