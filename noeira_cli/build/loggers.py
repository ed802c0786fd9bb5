"""Builds the loggers that the config names, or checks those that were given in Python."""

from typing import Any

from noeira_cli.config.validate import Config, logger_class_and_arguments
from noeira_cli.errors import UsageError


def build_loggers(config: Config, given: Any = None) -> list[Any]:
    """Return the run's loggers. `given`, an object with `log(row)` or a list of them, replaces those of `logger=`."""
    if given is not None:
        loggers = list(given) if isinstance(given, list | tuple) and not hasattr(given, "log") else [given]
        if not all(hasattr(member, "log") for member in loggers):
            raise UsageError("A logger needs a method log(row), which takes a dict of numbers.")
        return loggers
    entries = (logger_class_and_arguments(name, entry) for name, entry in config["logger"].items())
    return [logger_class(**arguments) for logger_class, arguments in entries]
