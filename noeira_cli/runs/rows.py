"""A run's rows of metrics: what they hold, how they are ranked, and metrics.jsonl, which has one to a line."""

import contextlib
import json
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from noeira_cli.errors import log
from noeira_cli.system.files import write_text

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


LOWEST = "-"
"""Before a metric's name, this means that lower is better."""


def row_key(best_by: str, names: Collection[str]) -> str | None:
    """The entry among a row's `names` that `best_by` means. An evaluation's figure wins over that of training."""
    name = best_by.removeprefix(LOWEST)
    return next((key for key in (f"eval_{name}", f"eval_task/{name}", name, f"task/{name}") if key in names), None)


def merit(best_by: str, row: Row) -> float | None:
    """The figure that `best_by` names in a row, signed so that higher is better. None if the row lacks it."""
    if best_by.removeprefix(LOWEST) == "success_rate":  # never that of the training episodes
        best_by = best_by.replace("success_rate", "eval_success_rate")
    key = row_key(best_by, row)
    return None if key is None else -row[key] if best_by.startswith(LOWEST) else row[key]


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the file's complete rows. A line cut short by a crash, or still being written, is skipped."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


class MetricsFile:
    """A logger that appends to the file. While the disk is full rows wait in memory, and no partial line is left."""

    def __init__(self, path: Path, earlier: list[Row]) -> None:
        self.path, self.rows = path, earlier
        self._written = len(earlier)
        write_text(path, _lines(earlier))
        self._size = path.stat().st_size

    def log(self, row: Row) -> None:
        self.rows.append(row)
        self._write(sync=False)

    def flush(self) -> None:
        self._write(sync=True)

    def close(self, status: str, outcome: str) -> None:
        self.flush()

    def _write(self, sync: bool) -> None:
        data = _lines(self.rows[self._written :]).encode()
        try:
            with self.path.open("ab") as file:
                file.write(data)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
        except OSError as error:
            with contextlib.suppress(OSError):
                os.truncate(self.path, self._size)
            log.warning(f"{self.path} cannot be written ({error.strerror}). Its rows are kept until it can.")
        else:
            self._size, self._written = self._size + len(data), len(self.rows)


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
