"""A comparison as a figure: a panel of curves for each environment, and one of the aggregates."""

import math
import textwrap
from pathlib import Path
from typing import Any, Literal

import numpy as np

from noeira_cli.analysis.comparison import Result, Statistic, curve, interval
from noeira_cli.analysis.score_tables import PARTIAL, STATISTICS, Comparison
from noeira_cli.runs.rows import score_of

Axis = Literal["steps", "time"]
_LINES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_MARKERS = "os^DvPX*<>h"
_MOST_POINTS, _RESAMPLES, _COLUMNS = 300, 2_000, 3


def style(index: int) -> dict[str, Any]:
    """The look of the `index`th method. Colours repeat after 10, with another line, and no look within 550."""
    return {"color": f"C{index % 10}", "linestyle": _LINES[index // 10 % 5], "marker": _MARKERS[index % 11]}


def plot(comparison: Comparison, out: Path, against: Axis | None = None) -> None:
    """Draw the curves, with 95% bands. With one environment and no `against`, draw both steps and time."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    results = comparison.results
    methods = list(dict.fromkeys(result.group.method for result in results))
    envs = list(dict.fromkeys(result.group.env for result in results))
    kinds: list[Axis] = [against] if against else ["steps", "time"] if len(envs) == 1 else ["steps"]
    panels = [(env, kind) for env in envs for kind in kinds]
    count = len(panels) + bool(comparison.aggregates)
    columns = 2 if count == 4 else min(count, _COLUMNS)
    width, rows = max(6.0, 4.0 * columns), math.ceil(count / columns)
    labels = [textwrap.fill(_legend(method, comparison), int(13 * width)) for method in methods]
    across = max(1, min(4, int(12 * width) // (8 + max(len(label) for label in labels))))
    legend_height = 0.22 * sum(label.count("\n") + 1 for label in labels) / across

    with rc_context({"text.parse_math": False, "pdf.fonttype": 42}):  # journals refuse Type 3 fonts
        figure = Figure(figsize=(width, 3.2 * rows + 0.3 + legend_height), layout="constrained")
        for index, (env, kind) in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1)
            for result in (result for result in results if result.group.env == env):
                _draw_curve(
                    axes, result, comparison.metric, comparison.statistic, kind, methods.index(result.group.method)
                )
            axes.set(title=env, xlabel="environment steps" if kind == "steps" else "minutes")
            axes.set_ylabel(f"{comparison.metric_name} ({STATISTICS[comparison.statistic]})")
            axes.grid(alpha=0.3)
            if kind == "steps":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if comparison.aggregates:
            _draw_aggregates(figure.add_subplot(rows, columns, count), comparison, methods)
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


def _draw_curve(axes: Any, result: Result, metric: str, statistic: Statistic, kind: Axis, index: int) -> None:
    """Draw the range that all of the group's seeds cover."""
    column, unit = (0, 1) if kind == "steps" else (1, 60)
    finite = {
        id(run): points[np.isfinite(points[:, 2])] for run in result.group.runs for points in [curve(run, metric)]
    }
    runs = [run for run in result.group.runs if len(finite[id(run)])]
    if not runs or result.step is None:
        return
    times = [finite[id(run)][:, column] for run in runs]
    end = min([own[-1] for own in times] + [result.step] * (kind == "steps"))
    x = np.unique(np.concatenate([*times, [end]]))
    x = x[(x >= min(end, max(own[0] for own in times))) & (x <= end)]
    x = x if len(x) <= _MOST_POINTS else np.linspace(x[0], x[-1], _MOST_POINTS)
    seeds = [
        np.mean([np.interp(x, finite[id(run)][:, column], finite[id(run)][:, 2]) for run in repeats], 0)
        for repeats in result.group.by_seed(runs)
    ]
    middle, low, high = interval([np.stack(seeds)], statistic, _RESAMPLES)
    axes.plot(x / unit, middle, markersize=4, markevery=max(1, len(x) // 8), **style(index))
    axes.fill_between(x / unit, low, high, color=style(index)["color"], alpha=0.2, linewidth=0)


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
    axes.set(
        title=f"all {len(comparison.ranges)} environments",
        xlabel=comparison.aggregate_name,
        ylim=(len(names) - 0.4, -0.6),
    )
    axes.grid(axis="x", alpha=0.3)
