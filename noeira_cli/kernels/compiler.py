"""What compiling needs of the machine: its tools, and a cache on disk for what they build."""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

import torch

from noeira_cli.system.files import cache_dir

PYTHON_HEADER_FIX = f"Run: sudo apt-get install python{sysconfig.get_python_version()}-dev"


@functools.cache
def _working_compiler(name: str) -> str | None:
    path = shutil.which(name)
    if path is None:
        return None
    try:
        probe = subprocess.run([path, "-x", "c++", "-fsyntax-only", "-"], input=b"int x;", capture_output=True)
    except OSError:
        return None
    return path if probe.returncode == 0 else None


def find_compiler() -> str | None:
    """The C++ compiler, `CXX` or else g++, if it works."""
    return _working_compiler(os.environ.get("CXX") or "g++")


def find_python_header() -> Path | None:
    """Python.h, if it is installed. Triton builds its launcher against it, so a GPU cannot compile without it."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does, for Debian
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    return header if header.is_file() else None


def missing_tool(device: torch.device) -> str | None:
    """Return a message that names the missing compiler or header and its fix, or None if the device can compile."""
    if find_compiler() is None:
        return (
            "No C++ compiler was found, so the kernels are not compiled, and run several times as slowly. Install g++."
        )
    if device.type == "cuda" and find_python_header() is None:
        return f"Python.h was not found, so Triton cannot compile the kernels. {PYTHON_HEADER_FIX}"
    return None


def cached_path(key: str, suffix: str) -> Path:
    """Where a file belongs in the cache. `key` is everything that went into it."""
    return cache_dir("kernels") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}{suffix}"


def cached_library(source: str, build: Callable[[Path], Path]) -> Path:
    """Return the path of the cached library for `source`. On a miss, `build` makes it in a scratch folder."""
    shared = cached_path(f"{_machine()}\n{source}", ".so")
    own = shared.with_stem(f"{shared.stem}-{os.getuid()}")
    for path in (shared, own):
        if _is_whole(path):
            return path
    with tempfile.TemporaryDirectory() as scratch:
        content = build(Path(scratch)).read_bytes()
    try:
        return _keep(shared, content)
    except PermissionError:  # in a folder with the sticky bit, only its owner may replace a file
        return _keep(own, content)


def write_cached(path: Path, data: bytes) -> None:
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
    write_cached(path, content)
    write_cached(path.with_suffix(".sha256"), hashlib.sha256(content).digest())
    return path


@functools.cache
def _machine() -> str:
    """Describe the CPU and torch for the cache key: code is CPU-specific, and cluster nodes may share a cache."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{torch.__version__} {platform.machine()} {platform.libc_ver()} {capability} {features}"
