"""metrics.jsonl: the run's own record, one JSON object to a line."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from noeira_cli.files import write_text
from noeira_cli.report.logger import Logger, Row, RunInfo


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


class MetricsFile(Logger):
    """Appends rows to the file. While the disk is full they wait in memory, and no partial line is left."""

    def __init__(self, path: Path, earlier: list[Row]) -> None:
        self.path, self.rows = path, earlier
        self._written, self._warned = len(earlier), False
        write_text(path, _lines(earlier))
        self._size = path.stat().st_size

    def start(self, run: RunInfo) -> None:
        self._warn = run.warn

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
            if not self._warned:
                self._warn(f"{self.path} cannot be written ({error.strerror}). Its rows are kept until it can.")
            self._warned = True
        else:
            self._size, self._written = self._size + len(data), len(self.rows)


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
