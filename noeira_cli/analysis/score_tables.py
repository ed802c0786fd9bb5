"""A comparison as a table: for the terminal, and as CSV, JSON, Markdown or LaTeX. Users' text stays text in each."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from noeira_cli.analysis.comparison import RETURN, Aggregate, Estimate, Result, Statistic
from noeira_cli.report.display import number, score_text
from noeira_cli.system.progress import duration

PARTIAL = "†"
STATISTICS = {"mean": "mean", "median": "median", "iqm": "IQM"}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", PARTIAL: r"\dag{}"}
_LATEX |= {special: f"\\{special}" for special in "&%$#_{}"}


@dataclass(frozen=True)
class Comparison:
    """All that the tables and the figure show."""

    results: Sequence[Result]
    aggregates: Sequence[Aggregate]
    ranges: Mapping[str, tuple[float, float]]
    """For each environment in the aggregates, the scores that count as 0 and 1."""
    metric: str
    statistic: Statistic

    @property
    def metric_name(self) -> str:
        """What headings call the metric."""
        return "return" if self.metric == RETURN else self.metric

    @property
    def aggregate_name(self) -> str:
        """What headings call the aggregate."""
        return f"normalised {STATISTICS[self.statistic]}"

    def notes(self, terminal: bool = False) -> list[str]:
        """The sentences that go under a table."""
        what = "Returns are evaluations" if self.metric == RETURN else f"Each figure is {self.metric}"
        notes = [f"{what}: the {STATISTICS[self.statistic]} over seeds [95% bootstrap interval]."]
        if any(result.from_training for result in self.results):
            notes.append("* includes training episodes, from a run with no evaluation yet.")
        marked = [_needs_mark(result) if terminal else result.partial for result in self.results]
        if any(marked) or any(one.partial for one in self.aggregates):
            notes.append(
                f"{PARTIAL} A run ended early or is unfinished. Its group is scored at the last step they share."
            )
        if self.aggregates:
            spans = "; ".join(f"{env} {number(low)} and {number(high)}" for env, (low, high) in self.ranges.items())
            notes.append(f"Normalised scores of 0 and 1 are: {spans}.")
            if any(one.estimate.low is None for one in self.aggregates):
                notes.append("A method with only one seed on some environment has no interval for its aggregate.")
            methods = dict.fromkeys(result.group.method for result in self.results)
            if lacking := [name for name in methods if name not in {one.method for one in self.aggregates}]:
                notes.append(f"Not scored on every environment, so with no aggregate: {'; '.join(lacking)}.")
        return notes


def _text(estimate: Estimate, form: Callable[[float], str] = number) -> str:
    if estimate.low is None or estimate.high is None:
        return form(estimate.value)
    return f"{form(estimate.value)} [{form(estimate.low)}, {form(estimate.high)}]"


def _score_cell(result: Result, final: bool = True) -> str:
    estimate, diverged = (result.final, result.diverged[0]) if final else (result.best, result.diverged[1])
    if result.step is None:
        return "-"
    if estimate is None:
        return score_text(None, diverged)
    marks = "*" * result.from_training + PARTIAL * (final and result.partial)
    return _text(estimate) + marks + (f" ({diverged:,} diverged)" if diverged else "")


def _needs_mark(result: Result) -> bool:
    """On the terminal, a lone run's status is beside its score already."""
    return result.partial and (len(result.group.runs) > 1 or result.group.runs[0].status == "done")


def _aggregate_cell(one: Aggregate) -> str:
    return _text(one.estimate, "{:.2f}".format) + PARTIAL * one.partial


def _status(result: Result) -> str:
    statuses = Counter(run.status for run in result.group.runs)
    return ", ".join(f"{total} {name}" if len(statuses) > 1 else name for name, total in statuses.items())


def _seconds(result: Result) -> float:
    return float(np.mean([run.rows[-1].get("time", 0) if run.rows else 0 for run in result.group.runs]))


def terminal_rows(comparison: Comparison) -> list[list[str]]:
    """The heads, and then a row for each group."""
    name, has_success = comparison.metric_name, any(result.success for result in comparison.results)
    extra = ["best return"] * (comparison.metric == RETURN) + ["final success"] * has_success
    rows = [["settings", "seeds", f"final {name}", *extra, "steps", "time", "status"]]
    for result in comparison.results:
        runs = result.group.runs
        seeds = len(result.group.by_seed(runs))
        cells = [result.group.label, str(seeds) if seeds == len(runs) else f"{seeds} ({len(runs)} runs)"]
        final = _score_cell(result)
        final = final if _needs_mark(result) else final.replace(PARTIAL, "")
        cells += [final] + [_score_cell(result, final=False)] * (comparison.metric == RETURN)
        cells += [_text(result.success, "{:.0%}".format) if result.success else "-"] * has_success
        rows.append([*cells, f"{result.step or 0:,}", duration(_seconds(result)), _status(result)])
    return rows


def aggregate_rows(comparison: Comparison) -> list[list[str]]:
    """The heads, and then a row for each method that has an aggregate."""
    heads = [f"over {len(comparison.ranges)} environments", comparison.aggregate_name]
    return [heads, *([one.method, _aggregate_cell(one)] for one in comparison.aggregates)]


def _paper_rows(comparison: Comparison) -> list[list[str]]:
    """A row for each method, and a column for each environment. Steps that differ within a column are named."""
    results = {(result.group.method, result.group.env): result for result in comparison.results}
    methods, envs = (list(dict.fromkeys(names)) for names in zip(*results, strict=True))
    steps = {
        env: {one.step for (_, own), one in results.items() if own == env and one.step is not None} for env in envs
    }
    totals = {one.method: _aggregate_cell(one) for one in comparison.aggregates}

    def cell(method: str, env: str) -> str:
        if (result := results.get((method, env))) is None or result.scores is None:
            return "-"
        at = f", {result.step:,} steps" if len(steps[env]) > 1 else ""
        return f"{_score_cell(result)} (n={len(result.scores)}{at})"

    heads = [f"{env} ({min(steps[env]):,} steps)" if len(steps[env]) == 1 else env for env in envs]
    rows = [[comparison.metric_name, *heads, *[comparison.aggregate_name] * bool(totals)]]
    for method in methods:
        rows.append([method, *(cell(method, env) for env in envs), *[totals.get(method, "-")] * bool(totals)])
    return rows


def _records(comparison: Comparison) -> list[dict[str, Any]]:
    records = []
    for result in comparison.results:
        group = result.group
        record: dict[str, Any] = {"env": group.env, "group": group.method}
        record |= {"metric": comparison.metric, "stat": comparison.statistic, "step": result.step}
        record |= dict(zip(Estimate._fields, result.final or (None,) * 3, strict=True))
        record |= {"seeds": 0 if result.scores is None else len(result.scores), "runs": len(group.runs)}
        record |= {"best": result.best and result.best.value, "success_rate": result.success and result.success.value}
        record |= {"partial": result.partial, "from_training": result.from_training, "diverged": result.diverged[0]}
        records.append(record | {"seconds": round(_seconds(result), 3), "status": _status(result)})
    return records


def as_csv(comparison: Comparison) -> str:
    """A header, and a row for each group and environment."""

    def inert(value: Any) -> Any:  # a spreadsheet would run it as a formula
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    records, out = _records(comparison), io.StringIO()
    csv.writer(out).writerows([records[0], *(map(inert, record.values()) for record in records)])
    return out.getvalue()


def as_json(comparison: Comparison) -> str:
    """The CSV's rows with each seed's score and each run's folder, and the aggregates."""
    groups = _records(comparison)
    for record, result in zip(groups, comparison.results, strict=True):
        scores = [] if result.scores is None else [float(x) if np.isfinite(x) else None for x in result.scores]
        record |= {"scores": scores, "folders": [str(run.folder) for run in result.group.runs]}
    totals = [{"group": one.method, **one.estimate._asdict(), "partial": one.partial} for one in comparison.aggregates]
    content = {"groups": groups, "aggregates": totals, "normalised_by": comparison.ranges if totals else {}}
    return json.dumps(content, indent=1) + "\n"


def as_markdown(comparison: Comparison) -> str:
    """A table with its notes."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|~$&#!]", r"\\\g<0>", " ".join(text.split()))

    heads, *rows = [[escaped(cell) for cell in row] for row in _paper_rows(comparison)]
    lines = [f"| {' | '.join(row)} |" for row in (heads, ["---", *["--:"] * (len(heads) - 1)], *rows)]
    return "\n".join([*lines, "", *map(escaped, comparison.notes())]) + "\n"


def as_latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package. The notes are comments above it, for its caption."""

    def escaped(text: str) -> str:
        plain = "".join(_LATEX.get(letter, letter) for letter in " ".join(text.split()))
        return re.sub(r"(?<![\w-])-(?=\d)", "$-$", plain)

    heads, *rows = [" & ".join(map(escaped, row)) + r" \\" for row in _paper_rows(comparison)]
    columns = "l" + "r" * (len(_paper_rows(comparison)[0]) - 1)
    table = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", heads, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join([*(f"% {escaped(note)}" for note in comparison.notes()), *table]) + "\n"


WRITERS = {".csv": as_csv, ".json": as_json, ".md": as_markdown, ".tex": as_latex}
