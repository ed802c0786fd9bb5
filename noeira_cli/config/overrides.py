"""Translates the `key=value` arguments that users type into Hydra's override grammar."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from noeira_cli.errors import UsageError
from noeira_cli.system.files import MINARI
from noeira_cli.system.yaml_files import MAX_DEPTH, literal, refuse_oversized

TEXT_KEYS = frozenset(
    {"run_dir", "resume", "env.task", "env.model", "env.id", "network._target_", "logger.mlflow.tracking_uri"}
    | {"init_from", "dataset", "replay.preload", "agent._target_", "note"}
)
"""Keys whose value is taken literally, so that a path needs only the shell's quoting."""

MAX_JOBS = 100_000


def _is_text(key: str) -> bool:
    return key in TEXT_KEYS or re.fullmatch(r"policies\.[^.]+\.checkpoint", key) is not None


def names_a_file(key: str, value: str) -> bool:
    """Whether this is an experiment given by its path."""
    return key == "experiment" and unquote(value).endswith((".yaml", ".yml"))


def split(argument: str) -> tuple[str, str]:
    """Split an argument into its key, without Hydra's `+` or `~` prefix, and its value."""
    key, equals, value = argument.partition("=")
    if not (equals and key) and not argument.startswith("~"):
        raise UsageError(f"{argument!r} is not key=value. Write settings like seed=1, with no spaces around the =.")
    return key.lstrip("+~"), value


def given(arguments: Sequence[str]) -> dict[str, str]:
    """The keys that the arguments set, each with its value as it was typed, less any quotes."""
    return {key: unquote(value) for key, value in map(split, arguments)}


def resumed_run(arguments: Sequence[str]) -> str | None:
    """The saved run whose settings these arguments change, if they name one with `resume=`."""
    source = given(arguments).get("resume", "null")
    return None if source in ("null", "auto") else source


def unquote(value: str) -> str:
    """Strip one pair of quotes, which a user may have added for Hydra."""
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def parse(argument: str) -> Override:
    """Parse one argument with Hydra's grammar, first quoting the value of a key that takes literal text."""
    key, value = split(argument)
    is_name = key == "name" and "${" not in value and not re.fullmatch(r"[\w.-]+(,[\w.-]+)+", value)  # else it may vary
    if (_is_text(key) or is_name) and value not in ("null", ""):
        quoted = QuotedString(literal(unquote(value)), Quote.single).with_quotes()
        argument = f"{argument.partition('=')[0]}={quoted}"
    try:
        override = OverridesParser.create().parse_override(argument)
        if not override.is_sweep_override():
            refuse_oversized(override.value(), f"The value of {key}")
        return override
    except RecursionError:
        raise UsageError(f"The value of {key} nests too deeply. The limit is {MAX_DEPTH} levels.") from None
    except HydraException:
        raise UsageError(
            f"{argument!r} cannot be parsed. A list looks like network.hidden=[64,64], and text with "
            f"spaces or punctuation needs quotes inside the shell's own: '{key}=\"some text\"'."
        ) from None


def for_hydra(arguments: Sequence[str], groups: Collection[str]) -> list[str]:
    """Convert one job's arguments to Hydra overrides. New keys need no `+`, because validation rejects unknown ones."""
    lines = []
    for argument in arguments:
        override = parse(argument)
        if override.is_sweep_override():
            raise UsageError(_several_values_message(argument))
        line, key = str(override.input_line), override.key_or_group
        if override.is_delete() or key.startswith("hydra"):
            lines.append(line)
        else:
            lines.append(("" if key in groups else "++") + line.lstrip("+"))
    return lines


def _several_values_message(argument: str) -> str:
    """Word the error for a comma-separated value, which may be meant as a number, a list or a sweep."""
    key, value = split(argument)
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value) and "hidden" not in key:
        one = f"For the number {value.replace(',', '')}, write {key}={value.replace(',', '')}. "
    elif re.fullmatch(r"-?\d+,\d+(e-?\d+)?", value) and key != "seed" and "hidden" not in key:
        one = f"For the number {value.replace(',', '.')}, write {key}={value.replace(',', '.')}. "
    else:
        one = f"For one list, write {key}=[{value}]. " if key != "seed" and "(" not in value else ""
    return f"{argument} names several values. {one}For a sweep with one run for each value, add -m."


def choices(arguments: Sequence[str], options: Callable[[str], Iterable[str]] = lambda group: ()) -> list[list[str]]:
    """For each of a multirun's arguments, list the arguments that it stands for. Each combination is a job.

    `options` lists a group's choices, for `glob()`.
    """
    each = [_choices(argument, options) for argument in arguments]
    _refuse_too_many(math.prod(map(len, each)), "These values")
    return each


def _refuse_too_many(jobs: float, what: str) -> None:
    if jobs > MAX_JOBS:
        raise UsageError(
            f"{what} would make {jobs:,.0f} jobs, and a multirun may have {MAX_JOBS:,}. "
            "Sweep fewer values, or search them with noeira sweep."
        )


def _choices(argument: str, options: Callable[[str], Iterable[str]]) -> list[str]:
    key, value = split(argument)
    if _is_text(key) or names_a_file(key, value):
        # A comma sweeps a path only where every part exists and the whole does not.
        parts = value.split(",")
        paths = [part.rpartition(":")[0] for part in parts] if key.endswith((".task", "._target_")) else parts
        swept = (
            key == "env.id"
            or all(part.startswith(MINARI) for part in parts)
            or (key == "agent._target_" and len(parts) > 1 and not os.path.exists(value.rpartition(":")[0]))
        )
        swept = swept or (
            key not in ("run_dir", "note") and all(map(os.path.exists, paths)) and not os.path.exists(value)
        )
        return [f"{key}={part}" for part in parts] if swept else [argument]
    override = parse(argument)
    if isinstance(pattern := override.value(), Glob):
        if not (matches := pattern.filter(known := list(options(key)))):
            among = f"Its choices are {', '.join(known)}." if known else f"glob() is for groups, and {key} is not one."
            raise UsageError(f"{argument} matches nothing. {among}")
        return [f"{argument.partition('=')[0]}={name}" for name in matches]
    try:
        if isinstance(sweep := override.value(), RangeSweep):  # counted first, since listing it may take hours
            _refuse_too_many((sweep.stop - sweep.start) / sweep.step, argument)  # type: ignore[operator]
        values = [job[0] for job in BasicSweeper.split_arguments([override], None)[0]]
    except (HydraException, IndexError, ZeroDivisionError):
        values = []
    if not values:
        raise UsageError(f"{argument} is not a list of values to sweep. Write it like seed=0,1,2.")
    return values
