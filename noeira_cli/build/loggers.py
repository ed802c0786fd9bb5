"""Builds the loggers that the config names, or checks those that were given in Python."""

from typing import Any

from noeira_cli.config import classes
from noeira_cli.config.validate import Config
from noeira_cli.errors import UsageError
from noeira_cli.report.logger import Logger


def build_loggers(config: Config, given: Any = None) -> list[Any]:
    """`given` is an object with a method `log(row)`, or a list of them. It replaces what `logger=` chose."""
    if given is not None:
        loggers = list(given) if isinstance(given, list | tuple) and not hasattr(given, "log") else [given]
        if not all(hasattr(member, "log") for member in loggers):
            raise UsageError("A logger needs a method log(row), which takes a dict of numbers.")
        return loggers
    loggers = []
    for name, entry in config["logger"].items():
        target = classes.locate(f"logger.{name}._target_", entry["_target_"], Logger)
        loggers.append(target(**{key: value for key, value in entry.items() if key != "_target_"}))
    return loggers
