"""A comparison as a figure: a panel of curves for each environment, and one of the aggregates."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from noeira_cli.analysis.aggregates import normalised, on_every_env
from noeira_cli.analysis.comparison import Result, curve
from noeira_cli.analysis.score_tables import PARTIAL, STATISTICS, Comparison
from noeira_cli.analysis.statistics import interval
from noeira_cli.runs.rows import score_of

Axis = Literal["steps", "time"]
_LINES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_MARKERS = "os^DvPX*<>h"
_MOST_POINTS, _RESAMPLES, _COLUMNS = 300, 2_000, 3


def style(index: int) -> dict[str, Any]:
    """The look of the `index`th method. Colours repeat after 10, with another line, and no look within 550."""
    return {"color": f"C{index % 10}", "linestyle": _LINES[index // 10 % 5], "marker": _MARKERS[index % 11]}


def plot(comparison: Comparison, out: Path, against: Axis | None = None, pooled: bool = False) -> None:
    """Draw the curves, with 95% bands. With one environment and no `against`, draw both steps and time.

    If `pooled`, one panel of normalised curves, aggregated over the environments, takes the place of theirs.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    results = comparison.results
    methods = list(dict.fromkeys(result.group.method for result in results))
    envs = list(dict.fromkeys(result.group.env for result in results))
    kinds: list[Axis] = [against] if against else ["steps", "time"] if len(envs) == 1 else ["steps"]
    shown: Sequence[str | None] = [None] if pooled else envs
    panels = [(env, kind) for env in shown for kind in kinds]
    count = len(panels) + bool(comparison.aggregates)
    columns = 2 if count == 4 else min(count, _COLUMNS)
    width, rows = max(6.0, 4.0 * columns), math.ceil(count / columns)
    labels = [textwrap.fill(_legend(method, comparison), int(13 * width)) for method in methods]
    across = max(1, min(4, int(12 * width) // (8 + max(len(label) for label in labels))))
    legend_height = 0.22 * sum(label.count("\n") + 1 for label in labels) / across

    with rc_context({"text.parse_math": False, "pdf.fonttype": 42}):  # journals refuse Type 3 fonts
        figure = Figure(figsize=(width, 3.2 * rows + 0.3 + legend_height), layout="constrained")
        for index, (env, kind) in enumerate(panels):
            _draw_curves(figure.add_subplot(rows, columns, index + 1), comparison, methods, env, kind)
        if comparison.aggregates:
            draw = _draw_profiles if comparison.statistic == "profile" else _draw_aggregates
            draw(figure.add_subplot(rows, columns, count, title=_everywhere(comparison)), comparison, methods)
        handles = [Line2D([], [], markersize=5, **style(index)) for index in range(len(methods))]
        legend = figure.legend(
            handles, [" "] * len(labels), loc="outside lower center", frameon=False, ncols=across, handlelength=3.5
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):  # it would drop one that starts with _
            text.set_text(label)
        figure.savefig(out, dpi=150)


def _legend(method: str, comparison: Comparison) -> str:
    own = [result for result in comparison.results if result.group.method == method]
    counts = sorted({len(result.scores) for result in own if result.scores is not None}) or [0]
    about = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]]))) + (" seed" if counts == [1] else " seeds")
    if diverged := sum(score_of(row)[1] for result in own for run in result.group.runs for row in run.rows):
        about += f", {diverged:,} evaluation episodes diverged"
    if any(result.partial for result in own):
        about += f", {PARTIAL} cut short"
    return f"{method} ({about})"


def _everywhere(comparison: Comparison) -> str:
    return f"all {len(comparison.ranges)} environments" if len(comparison.ranges) > 1 else min(comparison.ranges)


def _draw_curves(axes: Any, comparison: Comparison, methods: list[str], env: str | None, kind: Axis) -> None:
    """Draw each method on one environment or, with None, over all of them."""
    from matplotlib.ticker import EngFormatter

    scoring, ranges = comparison.scoring, comparison.ranges
    lines = on_every_env(comparison.results, ranges)
    if env is not None:
        lines = {one.group.method: [one] for one in comparison.results if one.group.env == env and one.step is not None}
    for method, results in lines.items():
        x, strata = seed_curves(results, scoring.metric, kind)
        if strata:
            strata = strata if env is not None else list(map(normalised, strata, ranges.values()))
            _draw_band(axes, x, interval(strata, scoring.centre, _RESAMPLES), methods.index(method))
    axes.set_title(_everywhere(comparison) if env is None else env)
    axes.set_xlabel("environment steps" if kind == "steps" else "minutes")
    axes.set_ylabel(f"{'normalised ' * (env is None)}{comparison.metric_name} ({STATISTICS[scoring.centre]})")
    axes.grid(alpha=0.3)
    if kind == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def seed_curves(results: Sequence[Result], metric: str, kind: Axis) -> tuple[np.ndarray, list[np.ndarray]]:
    """The steps or minutes that all of these results' runs cover, and each result's curves there, [seeds, points].

    There are no curves if a result has no finite point, or if the results have no stretch in common.
    """
    column, unit = (0, 1) if kind == "steps" else (1, 60)
    curves = {id(run): curve(run, metric) for result in results for run in result.group.runs}
    finite = {key: kept for key, points in curves.items() if len(kept := points[np.isfinite(points[:, 2])])}
    by_seed = [one.group.by_seed([run for run in one.group.runs if id(run) in finite]) for one in results]
    if not all(by_seed):
        return np.empty(0), []
    times = [points[:, column] for points in finite.values()]
    start = max(own[0] for own in times)
    end = min([own[-1] for own in times] + [result.step or 0 for result in results if kind == "steps"])
    if start > end and len(results) > 1:
        return np.empty(0), []
    x = np.unique(np.concatenate([*times, [end]]))
    x = x[(x >= min(start, end)) & (x <= end)]
    x = x if len(x) <= _MOST_POINTS else np.linspace(x[0], x[-1], _MOST_POINTS)
    values = {key: np.interp(x, points[:, column], points[:, 2]) for key, points in finite.items()}
    return x / unit, [
        np.stack([np.mean([values[id(run)] for run in repeats], 0) for repeats in seeds]) for seeds in by_seed
    ]


def _draw_band(axes: Any, x: np.ndarray, estimates: np.ndarray, index: int) -> None:
    middle, low, high = estimates
    axes.plot(x, middle, markersize=4, markevery=max(1, len(x) // 8), **style(index))
    axes.fill_between(x, low, high, color=style(index)["color"], alpha=0.2, linewidth=0)


def _draw_profiles(axes: Any, comparison: Comparison, methods: list[str]) -> None:
    for method in dict.fromkeys(one.method for one in comparison.aggregates):
        points = np.array(
            [(one.threshold, *one.estimate) for one in comparison.aggregates if one.method == method], float
        )
        _draw_band(axes, points[:, 0], points[:, 1:].T, methods.index(method))
    axes.set(xlabel=f"normalised {comparison.metric_name}", ylabel=f"{comparison.aggregate_name} above it")
    axes.grid(alpha=0.3)


def _draw_aggregates(axes: Any, comparison: Comparison, methods: list[str]) -> None:
    axes.use_sticky_edges = False  # or the lowest interval would touch the frame, and look like a bar
    for row, one in enumerate(comparison.aggregates):
        look, (value, low, high) = style(methods.index(one.method)), one.estimate
        if low is not None and high is not None:
            axes.barh(row, high - low, 0.5, low, color=look["color"], alpha=0.35)
        axes.plot([value], [row], color=look["color"], marker=look["marker"])
    names = [one.method if len(one.method) <= 24 else f"…{one.method[-23:]}" for one in comparison.aggregates]
    axes.set_yticks(
        range(len(names)),
        [name + PARTIAL * one.partial for name, one in zip(names, comparison.aggregates, strict=True)],
    )
    axes.set(xlabel=comparison.aggregate_name, ylim=(len(names) - 0.4, -0.6))
    axes.grid(axis="x", alpha=0.3)
