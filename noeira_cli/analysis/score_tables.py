"""A comparison as a table: for the terminal, and as CSV, JSON, Markdown or LaTeX. Users' text stays text in each."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from noeira_cli.analysis.aggregates import TABLE_THRESHOLDS, Aggregate, Ranges
from noeira_cli.analysis.comparison import RETURN, Result, Scoring
from noeira_cli.analysis.statistics import Estimate, Statistic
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
    ranges: Ranges
    scoring: Scoring
    statistic: Statistic
    """That of the aggregates."""
    baseline: str | None = None

    @property
    def metric_name(self) -> str:
        """What headings call the metric."""
        return "return" if self.scoring.metric == RETURN else self.scoring.metric

    @property
    def score_name(self) -> str:
        """What headings call a run's score."""
        return f"{'mean' if self.scoring.last is None else 'final'} {self.metric_name}"

    @property
    def aggregate_name(self) -> str:
        """What headings call the aggregate."""
        names = {"improvement": f"chance to beat {self.baseline}", "gap": "optimality gap", "profile": "share of runs"}
        return names.get(self.statistic) or f"normalised {STATISTICS[self.statistic]}"

    @property
    def aggregate_columns(self) -> dict[str, list[Aggregate]]:
        """The aggregates that tables show, by their heading."""
        if self.statistic != "profile":
            return {self.aggregate_name: list(self.aggregates)} if self.aggregates else {}
        return {
            f"{self.aggregate_name} above {at}": [one for one in self.aggregates if one.threshold == at]
            for at in TABLE_THRESHOLDS
        }

    def notes(self, terminal: bool = False) -> list[str]:
        """The sentences that go under a table."""
        metric, last = self.scoring.metric, self.scoring.last
        what = "Returns are evaluations" if metric == RETURN else f"Each figure is {metric}"
        notes = [f"{what}: the {STATISTICS[self.scoring.centre]} over seeds [95% bootstrap interval]."]
        if last != 1:
            how = f"the mean of its last {last} points" if last else "the area under its curve, divided by its steps"
            notes.append(f"A run's score is {how}.")
        if any(result.from_training for result in self.results):
            notes.append("* includes training episodes, from a run with no evaluation yet.")
        marked = [_needs_mark(result) if terminal else result.partial for result in self.results]
        if any(marked) or any(one.partial for one in self.aggregates):
            notes.append(
                f"{PARTIAL} A run ended early or is unfinished. Its group is scored at the last step they share."
            )
        if self.aggregates:
            spans = "; ".join(f"{env} {number(low)} and {number(high)}" for env, (low, high) in self.ranges.items())
            notes += [f"Normalised scores of 0 and 1 are: {spans}."] * (self.statistic != "improvement")
            if any(one.estimate.low is None for one in self.aggregates):
                notes.append("A method with only one seed on some environment has no interval for its aggregate.")
            methods = dict.fromkeys(result.group.method for result in self.results)
            scored = {self.baseline, *(one.method for one in self.aggregates)}
            if lacking := [name for name in methods if name not in scored]:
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
    has_best, has_success = comparison.scoring.metric == RETURN, any(result.success for result in comparison.results)
    extra = ["best return"] * has_best + ["final success"] * has_success
    rows = [["settings", "seeds", comparison.score_name, *extra, "steps", "time", "status"]]
    for result in comparison.results:
        runs = result.group.runs
        seeds = len(result.group.by_seed(runs))
        cells = [result.group.label, str(seeds) if seeds == len(runs) else f"{seeds} ({len(runs)} runs)"]
        final = _score_cell(result)
        final = final if _needs_mark(result) else final.replace(PARTIAL, "")
        cells += [final] + [_score_cell(result, final=False)] * has_best
        cells += [_text(result.success, "{:.0%}".format) if result.success else "-"] * has_success
        rows.append([*cells, f"{result.step or 0:,}", duration(_seconds(result)), _status(result)])
    return rows


def aggregate_rows(comparison: Comparison) -> list[list[str]]:
    """The heads, and then a row for each method that has an aggregate."""
    columns, count = comparison.aggregate_columns, len(comparison.ranges)
    heads = [f"over {count} environment{'s' * (count > 1)}", *columns]
    return [heads, *([own[0].method, *map(_aggregate_cell, own)] for own in zip(*columns.values(), strict=True))]


class _Cell(NamedTuple):
    text: str
    is_best: bool = False


def _column(methods: list[str], texts: dict[str, str], merits: dict[str, float]) -> list[_Cell]:
    """A cell for each method. Of several, those with the highest merit are the best."""
    best = max(merits.values()) if len(merits) > 1 else np.inf
    return [_Cell(texts.get(method, "-"), merits.get(method) == best) for method in methods]


def _paper_rows(comparison: Comparison) -> list[list[_Cell]]:
    """A row for each method, and a column for each environment. Steps that differ within a column are named."""
    methods = list(dict.fromkeys(result.group.method for result in comparison.results))
    columns = [[_Cell(comparison.metric_name), *map(_Cell, methods)]]
    for env in dict.fromkeys(result.group.env for result in comparison.results):
        own = {one.group.method: one for one in comparison.results if one.group.env == env and one.step is not None}
        steps, (worst, best) = {one.step or 0 for one in own.values()}, comparison.ranges.get(env, (0, 1))
        at = {method: f", {one.step:,} steps" * (len(steps) > 1) for method, one in own.items()}
        seeds = {method: len(one.scores) for method, one in own.items() if one.scores is not None}
        texts = {method: f"{_score_cell(one)} (n={seeds[method]}{at[method]})" for method, one in own.items()}
        merits = {method: one.final.value * (best - worst) for method, one in own.items() if one.final}
        head = f"{env} ({min(steps):,} steps)" if len(steps) == 1 else env
        columns.append([_Cell(head), *_column(methods, texts, merits)])
    sign = -1 if comparison.statistic == "gap" else 1
    for head, totals in comparison.aggregate_columns.items():
        texts = {one.method: _aggregate_cell(one) for one in totals}
        columns.append(
            [_Cell(head), *_column(methods, texts, {one.method: sign * one.estimate.value for one in totals})]
        )
    return [list(row) for row in zip(*columns, strict=True)]


def _records(comparison: Comparison) -> list[dict[str, Any]]:
    records = []
    for result in comparison.results:
        group = result.group
        record: dict[str, Any] = {"env": group.env, "group": group.method}
        record |= {"metric": comparison.scoring.metric, "stat": comparison.scoring.centre, "step": result.step}
        record |= dict(zip(Estimate._fields, result.final or (None,) * 3, strict=True))
        record |= {"seeds": 0 if result.scores is None else len(result.scores), "runs": len(group.runs)}
        record |= {"best": result.best and result.best.value, "success_rate": result.success and result.success.value}
        record |= {"partial": result.partial, "from_training": result.from_training, "diverged": result.diverged[0]}
        records.append(record | {"seconds": round(_seconds(result), 3), "status": _status(result)})
    return records


def _totals(comparison: Comparison) -> list[dict[str, Any]]:
    return [
        {"group": one.method, "stat": comparison.statistic, **one.estimate._asdict(), "partial": one.partial}
        | ({} if one.threshold is None else {"threshold": one.threshold})
        for one in comparison.aggregates
    ]


def as_csv(comparison: Comparison) -> str:
    """A header, and a row for each group and environment. A statistic that only aggregates have adds their rows."""

    def inert(value: Any) -> Any:  # a spreadsheet would run it as a formula
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    records, out = _records(comparison), io.StringIO()
    records += [] if comparison.statistic in STATISTICS else _totals(comparison)
    writer = csv.DictWriter(out, list(records[0] | records[-1]))
    writer.writeheader()
    writer.writerows({key: inert(value) for key, value in record.items()} for record in records)
    return out.getvalue()


def as_json(comparison: Comparison) -> str:
    """The CSV's rows with each seed's score and each run's folder, and the aggregates."""
    groups = _records(comparison)
    for record, result in zip(groups, comparison.results, strict=True):
        scores = [] if result.scores is None else [float(x) if np.isfinite(x) else None for x in result.scores]
        record |= {"scores": scores, "folders": [str(run.folder) for run in result.group.runs]}
    totals = _totals(comparison)
    content = {"groups": groups, "aggregates": totals, "normalised_by": comparison.ranges if totals else {}}
    return json.dumps(content, indent=1) + "\n"


def as_markdown(comparison: Comparison) -> str:
    """A table with its notes."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|~$&#!]", r"\\\g<0>", " ".join(text.split()))

    heads, *rows = [[escaped(cell.text) for cell in row] for row in _paper_rows(comparison)]
    lines = [f"| {' | '.join(row)} |" for row in (heads, ["---", *["--:"] * (len(heads) - 1)], *rows)]
    return "\n".join([*lines, "", *map(escaped, comparison.notes())]) + "\n"


def as_latex(comparison: Comparison) -> str:
    """A `tabular` for the package booktabs, with each column's best in bold. The notes are comments above it."""

    def escaped(text: str) -> str:
        plain = "".join(_LATEX.get(letter, letter) for letter in " ".join(text.split()))
        return re.sub(r"(?<![\w-])-(?=\d)", "$-$", plain)

    def marked(cell: _Cell) -> str:
        return rf"{{\bfseries\boldmath {escaped(cell.text)}}}" if cell.is_best else escaped(cell.text)

    cells = _paper_rows(comparison)
    heads, *rows = [" & ".join(map(marked, row)) + r" \\" for row in cells]
    columns = "l" + "r" * (len(cells[0]) - 1)
    table = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        heads,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    notes = [r"It needs \usepackage{booktabs}.", *map(escaped, comparison.notes())]
    return "\n".join([*(f"% {note}" for note in notes), *table]) + "\n"


WRITERS = {".csv": as_csv, ".json": as_json, ".md": as_markdown, ".tex": as_latex}
