"""The logger interface, through which a run's metrics reach files and trackers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noeira_cli.errors import first_line, log
from noeira_cli.runs.folder import Identity
from noeira_cli.runs.rows import Row, Score


@dataclass(frozen=True)
class RunInfo:
    """The details that `Logger.start` receives, before step 0 or before the first step of a resume."""

    folder: Path
    identity: Identity
    config: dict[str, Any]
    """Flat, with dotted keys."""
    step: int
    score: Callable[[], Score] = lambda: (None, 0)
    """Returns the run's latest evaluation."""


class Logger:
    """Receives rows of metrics. Only `log` is required: any object that has it will do."""

    def start(self, run: RunInfo) -> None:
        """Called when the run starts or resumes."""

    def log(self, row: Row) -> None:
        """Record one row. The training loop waits for this, so it must be quick."""

    def video(self, path: Path, step: int) -> None:
        """Called, from another thread, with each .mp4 that `trainer.video_every` has finished."""

    def flush(self) -> None:
        """Called just before a checkpoint is saved."""

    def status(self) -> str | None:
        """Return a status line for the dashboard, which calls this from its own thread."""
        return None

    def close(self, status: str, outcome: str) -> None:
        """Called when the run ends. `status` is `done`, `stopped` or `failed`."""


class Loggers(Logger):
    """Forwards each call to several loggers. One that fails is reported and dropped: it never stops training."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = list(members)

    def start(self, run: RunInfo) -> None:
        self._each("start", run)

    def log(self, row: Row) -> None:
        self._each("log", dict(row))

    def video(self, path: Path, step: int) -> None:
        self._each("video", path, step)

    def flush(self) -> None:
        self._each("flush")

    def close(self, status: str, outcome: str) -> None:
        self._each("close", status, outcome)

    def status(self) -> str | None:
        return next(filter(None, (member.status() for member in self.members if isinstance(member, Logger))), None)

    def _each(self, method: str, *arguments: Any) -> None:
        for member in self.members:
            try:
                if hasattr(member, method):
                    getattr(member, method)(*arguments)
            except Exception as error:
                self.members = [other for other in self.members if other is not member]
                log.warning(f"{type(member).__name__} failed and is switched off. {first_line(error)}")
