"""The logger interface, through which a run's metrics reach files and trackers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noeira_cli.errors import first_line

if TYPE_CHECKING:
    from noeira_cli.report.identity import Identity

Row = dict[str, float]
"""One row of metrics by name, always with `step` and `time`."""

Score = tuple[float | None, int]
"""An evaluation's mean return, or None if it has none, and the count of its episodes that diverged."""


def measurements(row: Row) -> Row:
    """Return a row's finite values, without `step` and `time`."""
    numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
    return {name: value for name, value in numbers.items() if name not in ("step", "time") and math.isfinite(value)}


def is_evaluation(row: Row) -> bool:
    """Whether a row has an evaluation, even one with no score."""
    return "eval_return" in row or "eval_diverged" in row


def score_of(record: Mapping[str, Any]) -> Score:
    """Read the evaluation in a row or a summary."""
    return record.get("eval_return"), int(record.get("eval_diverged", 0))


def last_score(rows: Sequence[Row]) -> Score:
    """Read the last evaluation among the rows."""
    return score_of(next((row for row in reversed(rows) if is_evaluation(row)), {}))


@dataclass(frozen=True)
class RunInfo:
    """The details that `Logger.start` receives, before step 0 or before the first step of a resume."""

    folder: Path
    identity: "Identity"
    config: dict[str, Any]
    """Flat, with dotted keys."""
    step: int
    warn: Callable[[str], None]
    note: Callable[[str], None]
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
        self._warn = run.warn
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
                self._warn(f"{type(member).__name__} failed and is switched off. {first_line(error)}")
