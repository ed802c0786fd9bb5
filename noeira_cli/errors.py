"""The errors that users see without a traceback."""

import difflib
import functools
import re
import signal
import sys
from collections.abc import Callable, Iterable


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


def warn(text: str) -> None:
    """Print a warning to standard error, because standard output may be JSON."""
    print(f"warning: {text}", file=sys.stderr)


warn_once = functools.cache(warn)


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
