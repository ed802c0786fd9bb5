"""Writes the tables of docs/performance.md, and draws their figures, from what results.py and sbx_baseline.py keep."""

import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from result_cases import DATASETS, FAST, PAPER, TABLES, Case
from results import DATA, ROOT, Result, read
from sbx_baseline import BASELINE

PAGE, IMAGES = ROOT / "docs" / "performance.md", ROOT / "docs" / "images"
SBX = json.loads(BASELINE.read_text())
Results = dict[tuple[str, int], Result]


def summed_up(values: Sequence[float], centre: Callable[[Sequence[float]], float] = statistics.median) -> str:
    """A cell: the values' centre in bold, and then each of them."""
    shown = [f"{value:,.{0 if abs(value) >= 10 else 2}f}" for value in (centre(values), *values)]
    return f"**{shown[0]}**" + (f" ({'; '.join(shown[1:])})" if len(values) > 1 else "")


def best_in_time(run: Result) -> float:
    """The best evaluation within the time limit, which holds only for the processor that it was measured on."""
    if run.processor != SBX["processor"]:
        raise SystemExit(f"{run.case} and SBX ran on different processors. Run sbx_baseline.py and `fast` on one.")
    return max(score for seconds, _, score in run.curve if seconds <= SBX["seconds"])


def fast_cells(case: Case, runs: list[Result]) -> list[str]:
    """The best evaluation within the time limit, beside the goal and SBX's. Then the last one, and its time."""
    best = [best_in_time(run) for run in runs]
    goal = "" if case.goal is None else f"{case.goal:,}" + (", **missed**" * (statistics.median(best) < case.goal))
    peer = f"{max(score for _, _, score in SBX['curves'][case.env_id]):,.0f}" if case.env_id else ""
    seconds = statistics.median(run.curve[-1][0] for run in runs)
    return [goal, summed_up(best), peer, summed_up([run.final for run in runs]), f"{seconds:,.0f}"]


def paper_cells(case: Case, runs: list[Result]) -> list[str]:
    """The last evaluation, beside the published curve at that step."""
    assert case.published is not None
    steps, scores = runs[0].curve[-1][1], [run.final for run in runs]
    mean, deviation = case.published[steps]
    distance = (statistics.mean(scores) - mean) / deviation
    return [f"{steps:,}", summed_up(scores, statistics.mean), f"{mean:,} ± {deviation:,}", f"{distance:+.1f}"]


def learning_cells(case: Case, runs: list[Result]) -> list[str]:
    """The last evaluation, and the best."""
    return [summed_up([run.final for run in runs]), summed_up([run.best for run in runs])]


def data_cells(case: Case, runs: list[Result]) -> list[str]:
    """How long it trained, and its last evaluation."""
    steps = [run.curve[-1][1] for run in runs]
    return [summed_up(steps[: 1 if len(set(steps)) == 1 else None]), summed_up([run.final for run in runs])]


LAYOUTS = {
    "fast": (fast_cells, r"experiment=fast (env=dmc )?", "Goal", "Best in time", "SBX's best", "Final", "Its seconds"),
    "data": (data_cells, rf"{DATASETS}/| (env\.|agent\.|network\.|trainer\.|total_)\S+", "Steps", "Final evaluation"),
    "paper": (paper_cells, r"experiment=paper | total_steps=\S+", "Steps", "Mean", "Published", "Deviations from it"),
    "learning": (learning_cells, "", "Final evaluation", "Best evaluation"),
}
"""For each table: its cells, the part of a command that it leaves out, and its columns."""


def runs_of(name: str, case: Case, results: Results) -> list[Result]:
    """The case's runs, or none if a seed is missing."""
    runs = [results[name, seed] for seed in case.seeds if (name, seed) in results]
    return runs if len(runs) == len(case.seeds) else []


def table(title: str, results: Results) -> str:
    """One table in Markdown. A letter in each row names its commit and processor, which are listed below."""
    cells, left_out, *columns = LAYOUTS[title]
    lines, sources, missing = [["Job", *columns, "Source"], ["---"] * (len(columns) + 2)], dict[str, str](), []
    for name, case in TABLES[title].items():
        job = f"`{re.sub(left_out, '', case.command)}`"
        if not (runs := runs_of(name, case, results)):
            missing.append(job)
            continue
        letters = {sources.setdefault(f"{run.commit} on {run.processor}", chr(ord("a") + len(sources))) for run in runs}
        stale = " **stale: its settings have changed**" if any(run.is_stale() for run in runs) else ""
        lines.append([job, *cells(case, runs), ", ".join(sorted(letters)) + stale])
    notes = [f"Commits: {'; '.join(f'({letter}) {source}' for source, letter in sources.items())}."]
    notes += [f"**Not measured:** {'; '.join(missing)}."] if missing else []
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def with_tables(page: str, results: Results) -> str:
    """The page, with each table between `<!-- results: TABLE -->` and `<!-- end -->` written afresh."""
    marked = r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda found: f"{found[1]}{table(found[2], results)}\n{found[3]}", page, flags=re.DOTALL)


def draw_paper(results: Results, file: Path) -> None:
    """Plot each seed of `experiment=paper` over the published mean and deviation."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    shown = [(case, runs) for name, case in PAPER.items() if (runs := runs_of(name, case, results))]
    figure, columns = Figure(figsize=(13, 5.2), layout="constrained"), (len(shown) + 1) // 2
    for index, (case, runs) in enumerate(shown, 1):
        axes, last = figure.add_subplot(2, columns, index), runs[0].curve[-1][1]
        assert case.published is not None
        steps, means, deviations = zip(*((at, *band) for at, band in case.published.items() if at <= last), strict=True)
        axes.axhspan(means[-1] - deviations[-1], means[-1] + deviations[-1], color="C1", alpha=0.15, linewidth=0)
        axes.errorbar(steps, means, deviations, fmt="o", color="C1", capsize=4, label="published, ± 1 deviation")
        for run in runs:
            _, steps, scores = zip(*run.curve, strict=True)
            axes.plot(steps, scores, "C0", linewidth=1.2, label="noeira, each seed" if run is runs[0] else "")
        title = " ".join(re.findall(r"(?:agent|env|hidden)=(\S+)", case.command))
        axes.set_title(title, fontsize="small")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("steps")
    figure.supylabel("evaluation return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(file, dpi=100)


def draw_fast(results: Results, file: Path) -> None:
    """Plot each seed of `experiment=fast`, and SBX, against time."""
    from matplotlib.figure import Figure

    shown = [(case, runs) for name, case in FAST.items() if case.env_id and (runs := runs_of(name, case, results))]
    figure = Figure(figsize=(13, 2.8), layout="constrained")
    for index, (case, runs) in enumerate(shown, 1):
        axes = figure.add_subplot(1, len(shown), index)
        lines = [(run.curve, "C0", "noeira, each seed" if run is runs[0] else "") for run in runs]
        for curve, colour, label in [*lines, (SBX["curves"][case.env_id], "C1", "SBX's SAC")]:
            seconds, _, scores = zip(*curve, strict=True)
            axes.plot([second / 60 for second in seconds], scores, colour, linewidth=1.2, label=label)
        axes.set(title=case.env_id, xlabel="minutes from the command", xlim=(0, SBX["seconds"] / 60))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("evaluation return")
    figure.axes[-1].legend(frameon=False, loc="upper left")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(), read(DATA)))
    draw_paper(read(DATA), IMAGES / "paper.png")
    draw_fast(read(DATA), IMAGES / "fast.png")
