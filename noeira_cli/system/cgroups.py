"""Finds the cgroups whose limits apply to this process, as in a container or a Slurm job."""

from collections.abc import Iterator
from pathlib import Path

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def folders(controller: str) -> Iterator[tuple[Path, int]]:
    """Yield the folder and the version of the process's cgroup and of each one above it. A container hides some."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        if not controllers or controller in controllers.split(","):
            yield from ((_CGROUP_ROOT / controllers / level, 1 if controllers else 2) for level in (own, *own.parents))
