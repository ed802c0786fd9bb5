"""usage: noeira compare RUN_OR_FOLDER... [key=value ...]

Compares runs, finished or live. A folder stands for every run below it. Runs that differ
only in their seed form a group, which is scored at the last step that they all reached.

  out=FILE           a figure (.png, .svg, .pdf) or a table (.csv, .tex, .md, .json); repeat it for several
  metric=NAME        any entry of metrics.jsonl; by default eval_return. -NAME: lower is better
  score=final        or last:K, the mean of a run's last K points, or area, its curve's mean height
  stat=mean          or median or iqm, over seeds, with a 95% stratified bootstrap interval.
                     Or, over the environments: improvement, the chance to beat baseline=GROUP;
                     gap, the optimality gap; or profile, the share of runs above each score
  step=N             score at this step, or the last one measured before it
  x=steps            or time: the figure's horizontal axis
  curves=each        or aggregate: the figure has one curve for each method, over all environments
  labels=FILE        YAML with groups' labels, in the order to show them, as in `agent=sac: SAC`
  normalize=FILE     YAML with each environment's scores for 0 and 1, as in `hopper: [20, 3500]`.
                     By default they are the worst and best in these runs
  tags=[a,b]         only the runs that have all of these tags
  ignore=[KEY,KEY]   pool runs although these settings differ; also code, noeira or python
"""

import importlib.util
import math
import re
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from rich.console import Console

from noeira_cli.analysis.aggregates import aggregate, score_ranges
from noeira_cli.analysis.comparison import Scoring, score_all
from noeira_cli.analysis.figure import plot
from noeira_cli.analysis.grouping import RunRecord, group, relabelled
from noeira_cli.analysis.score_tables import WRITERS, Comparison, aggregate_rows, terminal_rows
from noeira_cli.analysis.statistics import Statistic
from noeira_cli.cli.flags import as_list, read_options
from noeira_cli.config.arguments import check_value
from noeira_cli.errors import UsageError, log, suggest
from noeira_cli.report.display import print_fitted, printable
from noeira_cli.runs import provenance
from noeira_cli.runs.folder import METRICS, find_runs, is_run, is_trial, read_config, read_summary
from noeira_cli.runs.rows import read_rows
from noeira_cli.settings import Count, rule
from noeira_cli.system import imports
from noeira_cli.system.files import user_path, writable, write_text
from noeira_cli.system.yaml_files import flatten, read_literal

_FIGURES = (".png", ".svg", ".pdf")
_Score = Annotated[str, rule(re.compile(r"(final|area|last:[1-9][0-9]*)\Z").match, "that is final, area or last:K")]


@dataclass(frozen=True)
class Options:
    """The command's own keys, other than `out`."""

    metric: str = "eval_return"
    score: _Score = "final"
    stat: Statistic = "mean"
    baseline: str | None = None
    step: Count | None = None
    x: Literal["steps", "time"] | None = None
    curves: Literal["each", "aggregate"] = "each"
    labels: str | None = None
    normalize: str | None = None
    tags: Sequence[str | int | float] | str | int = ()
    ignore: Sequence[str] | str = ()

    def __post_init__(self) -> None:
        if (self.stat == "improvement") != (self.baseline is not None):
            raise UsageError("stat=improvement and baseline=GROUP go together, as in baseline=agent=sac. Give both.")

    @property
    def scoring(self) -> Scoring:
        """Beside a statistic that only aggregates have, each environment gets its mean."""
        last = None if self.score == "area" else int(self.score.partition(":")[2] or 1)
        centre = self.stat if self.stat in ("median", "iqm") else "mean"
        return Scoring(self.metric.removeprefix("-"), centre, self.step, last, self.metric.startswith("-"))


def main(argv: list[str]) -> int:
    """Print the table, and write the files."""
    paths, outs, options = _read(argv)
    _write(print_comparison(paths, options), outs, options)
    return 0


def _compare(paths: list[Path], options: Options) -> Comparison:
    scoring, labels = options.scoring, _given_labels(user_path(options.labels)) if options.labels else {}
    results = score_all(relabelled(group(_load(paths, options), as_list(options.ignore)), labels), scoring)
    if options.step and all(result.step is None for result in results):
        raise UsageError(f"No run has measured {scoring.metric} by step={options.step}. Choose a later step.")
    ranges = score_ranges(results, scoring)
    ranges = _given_ranges(user_path(options.normalize), list(ranges)) if options.normalize else ranges
    baseline = options.baseline and labels.get(options.baseline, options.baseline)
    asked = options.stat != scoring.centre or options.curves == "aggregate"
    aggregates = aggregate(results, ranges, options.stat, baseline) if asked or len(ranges) > 1 else []
    if asked and not aggregates:
        but = f", other than {baseline}," if baseline else ""
        raise UsageError(f"No group{but} has a score on every environment. Name only the runs that belong together.")
    # Scaled by its own range alone, one method's score would say nothing.
    aggregates = aggregates if asked or len(aggregates) > 1 or options.normalize else []
    return Comparison(results, aggregates, ranges, scoring, options.stat, baseline)


def print_comparison(paths: list[Path], options: Options) -> Comparison:
    """Print the table that compares the runs in and below `paths`."""
    comparison = _compare(paths, options)
    heads, *rows = terminal_rows(comparison)
    print_fitted(heads, rows, 0, ("time", "best return"))
    if comparison.aggregates:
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
    if (metric := options.scoring.metric) != Options.metric and metric not in names:
        raise UsageError(f"No run has the metric {metric}. {suggest(metric, names, 'metric=')}")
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


def _given_labels(file: Path) -> dict[str, str]:
    given = read_literal(file).items()
    return {str(group): str(check_value(f"In {file}, {group}", label, str | int | float)) for group, label in given}


def _given_ranges(file: Path, envs: list[str]) -> dict[str, tuple[float, float]]:
    given, ranges = read_literal(file), {}
    for env in envs:
        entry = env if env in given else env.partition("/")[0]  # a data set's own env
        if entry not in given:
            raise UsageError(f"{file} has no scores for {env}. Add a line such as `{env}: [0, 1000]`.")
        low, high = check_value(f"In {file}, {entry}", given[entry], tuple[float, float])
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
                plot(comparison, out, options.x, pooled=options.curves == "aggregate")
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
            raise UsageError("out= needs the `plot` extra for a figure. Run: pip install matplotlib")
        if out.name in ("summary.json", "run.json", "provenance.json") and is_run(out.parent):
            raise UsageError(f"out={out} is one of a run's own files. Choose another name.")
    return paths, outs, Options(**read_options(settings, Options))
