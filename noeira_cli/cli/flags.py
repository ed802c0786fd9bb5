"""What the commands share: reading their arguments, and ending a check."""

import argparse
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from annotated_types import Interval

from noeira_cli.errors import UsageError, suggest
from noeira_cli.system.files import user_path, writable

if TYPE_CHECKING:
    from noeira_cli.config.sources import SearchPath


class Parser(argparse.ArgumentParser):
    """Parses `key=value` arguments, mixed with Hydra's --config-dir and --config-name flags.

    Hydra's own parser is not used, because Python 3.14 rejects it.
    """

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("arguments", nargs="*")
        self.add_argument("--config-dir", "-cd", "--config-path", "-cp", type=Path)
        self.add_argument("--config-name", "-cn")

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def read(self, argv: Sequence[str]) -> tuple[argparse.Namespace, "SearchPath"]:
        """Parse `argv`, and return the flags and the config sources that they name."""
        flags, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            name, _, value = unknown[0].partition("=")
            hint = suggest(name, [flag for flag in self._option_string_actions if flag.startswith("--")])
            raise UsageError(
                f"There is no flag {name}. {hint} Settings have no dashes: {name.lstrip('-')}={value or 'VALUE'}."
            )
        from noeira_cli.config.sources import SearchPath

        if "resume=auto" in flags.arguments and any(re.match(r"[\w.+]*dir=.*\$\{now:", one) for one in flags.arguments):
            raise UsageError("resume=auto needs a folder that every attempt finds, so its name cannot hold ${now:...}.")
        flags.arguments = [_as_run_dir(argument) for argument in flags.arguments]
        folder, name = flags.config_dir and user_path(flags.config_dir), flags.config_name
        if folder is not None and folder.is_file():
            folder, name = folder.parent, folder.name
        elif folder is None and name is not None and Path(name).is_file():
            folder, name = Path(name).parent, Path(name).name
        return flags, SearchPath(folder, name)


def _as_run_dir(argument: str) -> str:
    """Rewrite `hydra.run.dir=` or `hydra.sweep.dir=` as `run_dir=`, and fix the time in its name."""
    from noeira_cli.config.hydra_block import at_this_moment

    key, _, value = argument.lstrip("+").partition("=")
    if key not in ("run_dir", "hydra.run.dir", "hydra.sweep.dir"):
        return argument
    return f"run_dir={at_this_moment(value)}"


def read_options(argv: Sequence[str], spec: Callable[..., Any], prefix: str = "") -> dict[str, Any]:
    """Parse `key=value` arguments and check them against the annotations of `spec`. Strings stay as typed."""
    from noeira_cli.config import overrides
    from noeira_cli.config.arguments import check_arguments

    hints = typing.get_type_hints(spec)
    given: dict[str, Any] = {}
    for argument in argv:
        key, value = overrides.split(argument)
        key = key.removeprefix(prefix)
        if key not in hints or hints[key] in (str, str | None):
            given[key] = overrides.unquote(value)
        else:
            parsed = overrides.parse(argument)
            given[key] = value if parsed.is_sweep_override() else parsed.value()
    return check_arguments(prefix.rstrip("."), given, spec)


def as_list(value: Any) -> list[str]:
    """A setting that is a list of words, one word or null, as a list of text."""
    return [str(one) for one in value] if isinstance(value, list | tuple) else [] if value is None else [str(value)]


def partition(argv: Sequence[str], *prefixes: str) -> tuple[list[str], list[str]]:
    """Split the arguments into those that start with one of `prefixes`, ignoring Hydra's `+`, and the rest."""
    matching = [argument for argument in argv if argument.lstrip("+").startswith(prefixes)]
    return matching, [argument for argument in argv if argument not in matching]


def take_options(argv: Sequence[str], spec: Callable[..., Any], prefix: str) -> tuple[dict[str, Any], list[str]]:
    """Return the parsed options whose keys start with `prefix`, and the remaining arguments."""
    own, rest = partition(argv, prefix)
    return read_options(own, spec, prefix), rest


@dataclass
class _Jobs:
    jobs: Annotated[int, Interval(ge=1, le=4096)] = 1


def take_jobs(argv: Sequence[str]) -> tuple[int | None, list[str]]:
    """Return the N of `jobs=N`, or None if it is absent, and the remaining arguments."""
    own, rest = partition(argv, "jobs=")
    return read_options(own, _Jobs).get("jobs"), rest


def take_out(argv: Sequence[str], label: str, name: str) -> tuple[Callable[[], Path], list[str]]:
    """Return a function that prepares and returns the command's output path, and the remaining arguments.

    The file is `out=`, or else `name` in `run_dir=` or in a new folder under outputs/.
    """
    from noeira_cli.config import overrides
    from noeira_cli.runs.folder import new_folder

    given = {key: overrides.unquote(value) for key, value in map(overrides.split, argv)}
    if "out" in given and Path(given["out"]).suffix != Path(name).suffix:
        raise UsageError(f"out={given['out']} must end in {Path(name).suffix}.")

    def place() -> Path:
        if "out" in given:
            return writable("out", user_path(given["out"]))
        return writable("run_dir", (user_path(given["run_dir"]) if given.get("run_dir") else new_folder(label)) / name)

    return place, [argument for argument in argv if overrides.split(argument)[0] not in ("out", "run_dir")]


def report_faults(faults: list[str]) -> int:
    """Print what a check has found, and return the exit status for that."""
    print(*faults, sep="\n")
    print(f"{len(faults)} {'faults' if len(faults) > 1 else 'fault'} found.")
    return 2
