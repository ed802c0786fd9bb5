"""usage: noeira compare RUN_OR_FOLDER... [key=value ...]

Compares runs, finished or live. A folder stands for every run below it. Runs that differ
only in their seed form a group, which is scored at the last step that they all reached.

  out=FILE           a figure (.png, .svg, .pdf) or a table (.csv, .tex, .md, .json); repeat it for several
  metric=NAME        any entry of metrics.jsonl; by default eval_return
  stat=mean          or median or iqm, over seeds, with a 95% stratified bootstrap interval
  step=N             score at this step, or the last one measured before it
  x=steps            or time: the figure's horizontal axis
  normalize=FILE     YAML with each environment's scores for 0 and 1, as in `hopper: [20, 3500]`.
                     By default they are the lowest and highest in these runs
  tags=[a,b]         only the runs that have all of these tags
  ignore=[KEY,KEY]   pool runs although these settings differ; also code, noeira or python
"""

import importlib.util
import math
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rich.console import Console

from noeira_cli.analysis.comparison import aggregate, score, score_ranges
from noeira_cli.analysis.figure import plot
from noeira_cli.analysis.grouping import RunRecord, group
from noeira_cli.analysis.score_tables import WRITERS, Comparison, aggregate_rows, terminal_rows
from noeira_cli.cli.flags import as_list, read_options
from noeira_cli.config.arguments import check_value
from noeira_cli.errors import UsageError, log, suggest
from noeira_cli.report.display import print_fitted, printable
from noeira_cli.runs import provenance
from noeira_cli.runs.folder import METRICS, find_runs, is_run, is_trial, read_config, read_summary
from noeira_cli.runs.rows import read_rows
from noeira_cli.settings import Count
from noeira_cli.system import imports
from noeira_cli.system.files import user_path, writable, write_text
from noeira_cli.system.yaml_files import flatten, read_literal

_FIGURES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Options:
    """The command's own keys, other than `out`."""

    metric: str = "eval_return"
    stat: Literal["mean", "median", "iqm"] = "mean"
    step: Count | None = None
    x: Literal["steps", "time"] | None = None
    normalize: str | None = None
    tags: Sequence[str | int | float] | str | int = ()
    ignore: Sequence[str] | str = ()


def main(argv: list[str]) -> int:
    """Print the table, and write the files."""
    paths, outs, options = _read(argv)
    _write(print_comparison(paths, options), outs, options)
    return 0


def print_comparison(paths: list[Path], options: Options) -> Comparison:
    """Print the table that compares the runs in and below `paths`."""
    runs = _load(paths, options)
    results = [score(one, options.metric, options.stat, options.step) for one in group(runs, as_list(options.ignore))]
    if options.step and all(result.step is None for result in results):
        raise UsageError(f"No run has measured {options.metric} by step={options.step}. Choose a later step.")
    ranges = score_ranges(results, options.metric)
    ranges = _given_ranges(user_path(options.normalize), list(ranges)) if options.normalize else ranges
    aggregates = aggregate(results, ranges, options.stat) if len(ranges) > 1 else []
    # Scaled by its own range alone, one method's score would say nothing.
    aggregates = aggregates if len(aggregates) > 1 or options.normalize else []
    comparison = Comparison(results, aggregates, ranges, options.metric, options.stat)

    heads, *rows = terminal_rows(comparison)
    print_fitted(heads, rows, 0, ("time", "best return"))
    if aggregates:
        heads, *rows = aggregate_rows(comparison)
        print()
        print_fitted(heads, rows, 0)
    for note in map(printable, comparison.notes(terminal=True)):
        print(textwrap.fill(note, Console().width) if sys.stdout.isatty() else note)
    return comparison


def _load(paths: list[Path], options: Options) -> list[RunRecord]:
    runs, wanted = [], set(as_list(options.tags))
    for folder in {folder.resolve(): folder for path in paths for folder in find_runs(path)}.values():
        config, status = flatten(read_config(folder)), read_summary(folder).get("status", "unfinished")
        if wanted <= set(as_list(config.get("tags"))):
            rows, record = list(read_rows(folder / METRICS)), provenance.read(folder)
            runs.append(RunRecord(folder, config, rows, status, record, is_trial(folder)))
    if not runs:
        raise UsageError(f"No run there has the tags {', '.join(sorted(wanted))}. noeira runs lists each run's tags.")
    names = {name for run in runs for row in run.rows for name in row}
    if options.metric != Options.metric and options.metric not in names:
        raise UsageError(f"No run has the metric {options.metric}. {suggest(options.metric, names, 'metric=')}")
    keys = {key for run in runs for key in (*run.config, *run.distinctions)}
    for name in as_list(options.ignore):
        if name not in ("code", "noeira", "python") and not any(f"{key}.".startswith(f"{name}.") for key in keys):
            raise UsageError(f"ignore={name} is not a setting of these runs. {suggest(name, keys)}")
    unknown = [run for run in runs if not run.provenance and any(map(_is_users_code, run.config.items()))]
    if len(unknown) > 1:
        log.warning(
            f"{len(unknown)} runs use your own code but did not record it, so they are pooled by their settings alone."
        )
    return runs


def _is_users_code(setting: tuple[str, object]) -> bool:
    key, value = setting
    names_code = key.endswith((".task", "._target_", ".entry_point")) and isinstance(value, str)
    return names_code and not imports.is_noeiras(str(value))


def _given_ranges(file: Path, envs: list[str]) -> dict[str, tuple[float, float]]:
    given, ranges = read_literal(file), {}
    for env in envs:
        if env not in given:
            raise UsageError(f"{file} has no scores for {env}. Add a line such as `{env}: [0, 1000]`.")
        low, high = check_value(f"In {file}, {env}", given[env], tuple[float, float])
        if math.isclose(low, high):
            raise UsageError(f"In {file}, {env} needs two different scores: the one for 0, and the one for 1.")
        ranges[env] = low, high
    return ranges


def _write(comparison: Comparison, outs: list[Path], options: Options) -> None:
    for out in outs:
        try:
            if (ending := writable("out", out).suffix.lower()) in WRITERS:
                write_text(out, WRITERS[ending](comparison))
            else:
                plot(comparison, out, options.x)
        except OSError as error:
            raise UsageError(f"out={out} cannot be written ({error.strerror}). Choose another folder.") from None
        print(f"{'table' if ending in WRITERS else 'plot'}: {out}")


def _read(argv: list[str]) -> tuple[list[Path], list[Path], Options]:
    paths, outs, settings = [], [], []
    for argument in argv:
        key, equals, value = argument.partition("=")
        if not (equals and key.isidentifier()) or Path(argument).exists():
            paths.append(user_path(argument))
        elif key == "out":
            outs.append(user_path(value))
        elif key in Options.__annotations__:
            settings.append(argument)
        else:
            known = ", ".join(f"{name}=" for name in Options.__annotations__)
            raise UsageError(f"There is no folder or setting {argument}. The settings are out=FILE, {known}.")
    if not paths:
        raise UsageError("Name the runs to compare, as in: noeira compare outputs/")
    for out in outs:
        if out.suffix.lower() not in (*_FIGURES, *WRITERS):
            raise UsageError(f"out={out} must end in one of {', '.join([*_FIGURES, *WRITERS])}.")
        if out.suffix.lower() in _FIGURES and importlib.util.find_spec("matplotlib") is None:
            raise UsageError("out= needs the `plot` extra for a figure. RunRecord: pip install matplotlib")
        if out.name in ("summary.json", "run.json", "provenance.json") and is_run(out.parent):
            raise UsageError(f"out={out} is one of a run's own files. Choose another name.")
    return paths, outs, Options(**read_options(settings, Options))
