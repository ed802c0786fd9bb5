"""The errors that users see without a traceback, and the log that takes every note and warning."""

import contextlib
import difflib
import logging
import re
import signal
import sys
from collections.abc import Callable, Iterable
from typing import ClassVar, Self, TextIO


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix; the exit status is 2."""


class MissingError(UsageError):
    """A setting that has no default was not given."""


class RunError(RuntimeError):
    """A run that started and could not go on; the exit status is 1."""


def exit_status(command: Callable[[], int]) -> int:
    """Call `command` and return its exit status, or the status for the error or Ctrl-C that ended it."""
    try:
        return command()
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


log = logging.getLogger("noeira")
"""`log.info` says what noeira chose or did by itself, and `log.warning` what may be wrong."""


class Printer(logging.Handler):
    """Prints each message of the log once, from `level` up. While it is entered, it replaces the printer before it."""

    _entered: ClassVar[list["Printer"]] = []

    def __init__(self, level: int = logging.INFO) -> None:
        super().__init__(level)
        self._printed: set[str] = set()

    def __enter__(self) -> Self:
        self._entered.append(self)
        self._attach_the_latest()
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.remove(self)
        self._attach_the_latest()

    def _attach_the_latest(self) -> None:
        log.handlers = [self._entered[-1], *(handler for handler in log.handlers if not isinstance(handler, Printer))]

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._printed:
            self._printed.add(text)
            self.show(text, record.levelno >= logging.WARNING)

    def show(self, text: str, is_warning: bool = False) -> None:
        """Print a line. Warnings go to standard error, because standard output may be JSON."""
        if is_warning:
            write_line(sys.stderr, f"warning: {text}")
        elif self.level <= logging.INFO:
            write_line(sys.stdout, text)


QUIET, SILENT = logging.WARNING, logging.CRITICAL
"""The levels of a printer that shows only warnings, and of one that shows nothing."""
log.setLevel(logging.INFO)
Printer(QUIET).__enter__()
log.propagate = False  # or a program that sets up logging would print everything twice


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that suggests the nearest valid name, or lists them all if none is near."""
    choices = sorted(set(known))
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = [by_lower_case[match] for match in difflib.get_close_matches(name.lower(), by_lower_case, n=1)]
    nearest = nearest or [choice for choice in choices if name.lower() in re.split(r"[._]", choice)][:4]
    if nearest:
        return f"Did you mean {' or '.join(prefix + choice for choice in nearest)}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def first_line(error: BaseException) -> str:
    """Return the error's type and first line, to quote another library's error briefly."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def describe_error(error: BaseException) -> str:
    """The whole message of one of noeira's errors, or the first line of any other."""
    return str(error) if isinstance(error, UsageError | RunError) else first_line(error)


def write_line(stream: TextIO, text: str) -> None:
    """Write a line in one call, so that threads do not interleave. A closed pipe or a full disk must not end a run."""
    with contextlib.suppress(OSError, ValueError):
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding) + "\n", end="", file=stream, flush=True)
