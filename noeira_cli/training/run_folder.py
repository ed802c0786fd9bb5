"""A run's folder, held by one process at a time."""

import errno
import fcntl
import itertools
import json
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from noeira_cli.errors import UsageError
from noeira_cli.files import write_text

OUTPUTS = Path("outputs")
_RUN_FILES = ("config.yaml", "metrics.jsonl", "summary.json", "checkpoints")


def safe_name(text: str) -> str:
    """`text` without the characters that shells and Hydra treat specially."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:100]


def new_folder(label: str) -> Path:
    """Make a folder under outputs/ that no other process has, even one started in the same second."""
    stem = safe_name(f"{label}-{time.strftime('%Y%m%d-%H%M%S')}")
    for attempt in itertools.count(1):
        path = OUTPUTS / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            OUTPUTS.mkdir(exist_ok=True)
            if not path.exists():
                path.mkdir()
                break
        except OSError as error:
            if not path.exists():
                raise _unwritable(path, error) from None
    return path


def refuse_if_used(path: Path) -> None:
    """A new run never overwrites an old one."""
    found = [name for name in _RUN_FILES if (path / name).is_file() or any((path / name).glob("*"))]
    if found:
        raise UsageError(
            f"{path} already holds a run's files ({', '.join(found)}). "
            "Choose another run_dir, or continue that run with resume= in place of run_dir=."
        )


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Make the folder, and keep other processes out of it. The system drops the lock if this one dies."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("a")
    except OSError as error:
        raise _unwritable(path, error) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another process is using {path}. Wait for it to end, or stop it.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # a file system with no locks
                raise
        yield


class RunFolder:
    """Locked while it is entered."""

    def __init__(self, path: Path, *, new: bool) -> None:
        self.path, self._new = path, new
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"

    def __enter__(self) -> "RunFolder":
        with ExitStack() as stack:
            stack.enter_context(locked(self.path))
            if self._new:
                refuse_if_used(self.path)
            try:
                self.checkpoints.mkdir(exist_ok=True)
            except OSError as error:
                raise _unwritable(self.path, error) from None
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @contextmanager
    def beginning(self, config: str) -> Iterator[None]:
        """Record the config, and refuse the run if the block cannot write. A live run has no summary."""
        try:
            write_text(self.path / "config.yaml", config)
            self.summary.unlink(missing_ok=True)
            yield
        except OSError as error:
            raise _unwritable(self.path, error) from None

    def finish(self, summary: dict[str, Any]) -> None:
        """Write summary.json."""
        write_text(self.summary, json.dumps(summary, indent=2) + "\n")


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"The run's folder {path} cannot be written ({error.strerror}). Choose another run_dir.")
