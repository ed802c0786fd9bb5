"""Groups runs by their settings, and sums up each group's seeds."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from noeira_cli.report.display import duration, number, score_text, typed
from noeira_cli.report.logger import Row, Score, is_evaluation, last_score, score_of

RESAMPLES = 10_000
_NAMES = ("env.name", "agent.name")
_INCIDENTAL = (
    *("seed", "run_dir", "resume", "trust", "tuned"),
    *("trainer.log_every", "trainer.checkpoint_every", "env.workers", "env.info_keys"),
)


@dataclass(frozen=True)
class Run:
    """One run. `config` is flat. `status` comes from its summary, or is `unfinished` if it is live or was killed."""

    folder: Path
    config: dict[str, Any]
    rows: list[Row]
    status: str

    def curve(self) -> np.ndarray:
        """Return [points, 3] rows of step, time and return: from evaluations, or training if there are none yet."""
        name = "eval_return" if self.evaluated else "episode_return"
        return np.array([(row["step"], row["time"], row[name]) for row in self.rows if name in row]).reshape(-1, 3)

    @property
    def evaluated(self) -> bool:
        """Whether it has an evaluation yet."""
        return any(map(is_evaluation, self.rows))

    def final(self) -> Score:
        """The last evaluation, or the last training episodes if there is none yet."""
        return last_score(self.rows) if self.evaluated else (self.curve()[-1, 2], 0)

    def best(self) -> Score:
        """The best evaluation, or the best training episodes if there is none yet."""
        if not self.evaluated:
            return self.curve()[:, 2].max(), 0
        with_score = [row for row in self.rows if "eval_return" in row]
        return score_of(max(with_score, key=lambda row: row["eval_return"])) if with_score else self.final()


def _is_incidental(key: str) -> bool:
    return key in _INCIDENTAL or key.startswith("logger.")


def group(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group runs that differ only in their seed. Each group's label lists the settings that tell it from the rest."""
    settings = [{key: typed(value) for key, value in run.config.items() if not _is_incidental(key)} for run in runs]
    # A key is shown only if it varies among runs of one env and agent. Otherwise their names account for it.
    families: dict[tuple[Any, ...], list[dict[str, str]]] = {}
    for one in settings:
        families.setdefault(tuple(one.get(name) for name in _NAMES), []).append(one)
    keys = dict.fromkeys(key for one in settings for key in one)
    shown = [key for key in keys if any(len({one.get(key) for one in family}) > 1 for family in families.values())]
    names = [name for name in _NAMES if len({one.get(name) for one in settings}) > 1]
    shown = [*(names if names or shown else _NAMES), *shown]

    groups: dict[str, list[Run]] = {}
    for run, one in zip(runs, settings, strict=True):
        label = " ".join(f"{key.removesuffix('.name')}={one[key]}" for key in shown if key in one)
        groups.setdefault(label, []).append(run)
    return groups


def by_seed(runs: Sequence[Run]) -> list[list[Run]]:
    """Group runs by seed. Repeats of one seed are not independent, so callers average them first."""
    seeds = dict.fromkeys(typed(run.config.get("seed")) for run in runs)
    return [[run for run in runs if typed(run.config.get("seed")) == seed] for seed in seeds]


def bootstrap(values: np.ndarray) -> np.ndarray:
    """The mean over axis 0 and its 95% percentile-bootstrap interval: [mean, low, high]."""
    count = len(values)
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES) / count
    return np.stack([values.mean(0), *np.percentile(weights @ values, [2.5, 97.5], axis=0)])


def cells(runs: Sequence[Run]) -> list[str]:
    """Format one group as table cells: seeds, final return, best return, steps, time and status."""
    scored = [run for run in runs if run.evaluated or len(run.curve())]
    evaluated = all(run.evaluated for run in scored)

    def interval(score_of_run: Callable[[Run], Score]) -> str:
        scores = [[score_of_run(run) for run in repeats] for repeats in by_seed(scored)]
        if not scores:
            return "-"
        diverged = sum(count for repeats in scores for _, count in repeats)
        returns: list[Any] = [[value for value, _ in repeats] for repeats in scores]
        if any(None in repeats for repeats in returns):  # leaving that seed out would flatter the group
            return score_text(None, diverged)
        mean, low, high = map(number, bootstrap(np.array([np.mean(repeats) for repeats in returns])))
        text = (f"{mean} [{low}, {high}]" if len(scores) > 1 else mean) + ("" if evaluated else "*")
        return f"{text} ({diverged:,} diverged)" if diverged else text

    steps, seconds = np.mean([(run.rows[-1]["step"], run.rows[-1]["time"]) if run.rows else (0, 0) for run in runs], 0)
    seeds, statuses = len(by_seed(runs)), Counter(run.status for run in runs)
    count = str(seeds) if seeds == len(runs) else f"{seeds} ({len(runs)} runs)"
    status = ", ".join(f"{total} {name}" if len(statuses) > 1 else name for name, total in statuses.items())
    return [count, interval(Run.final), interval(Run.best), f"{steps:,.0f}", duration(seconds), status]


def success_cell(runs: Sequence[Run]) -> str:
    """Format the success rate of a group's last evaluations. Once any has one, a run that has none counts as 0."""

    def last_rate(run: Run) -> float | None:
        return next(row for row in reversed(run.rows) if is_evaluation(row)).get("eval_success_rate")

    rates = [[last_rate(run) for run in repeats] for repeats in by_seed([run for run in runs if run.evaluated])]
    if all(rate is None for repeats in rates for rate in repeats):
        return "-"
    mean, low, high = bootstrap(np.array([np.mean([rate or 0 for rate in repeats]) for repeats in rates]))
    return f"{mean:.0%} [{low:.0%}, {high:.0%}]" if len(rates) > 1 else f"{mean:.0%}"


def plot(groups: dict[str, list[Run]], out: Path) -> None:
    """Plot mean return against steps and against time, with a 95% band, over the range that all seeds cover."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(10, 3.8 + 0.2 * len(groups)), layout="constrained")
        by_step, by_time = figure.subplots(1, 2, sharey=True)
        for index, (label, runs) in enumerate(groups.items()):
            seeds = [[run.curve() for run in repeats] for repeats in by_seed([r for r in runs if len(r.curve())])]
            curves = [curve for repeats in seeds for curve in repeats]
            about = f"{len(seeds)} {'seeds' if len(seeds) > 1 else 'seed'}"
            if diverged := sum(score_of(row)[1] for run in runs for row in run.rows):
                about += f", {diverged:,} evaluation episodes diverged"
            for axes, column, unit in ((by_step, 0, 1), (by_time, 1, 60)) if curves else ():
                x = np.unique(np.concatenate([curve[:, column] for curve in curves]))
                end = min(curve[-1, column] for curve in curves)
                x = x[(x >= min(end, max(curve[0, column] for curve in curves))) & (x <= end)]
                x = x if len(x) <= 400 else np.linspace(x[0], x[-1], 400)
                returns = [np.mean([np.interp(x, c[:, column], c[:, 2]) for c in repeats], 0) for repeats in seeds]
                mean, low, high = bootstrap(np.stack(returns))
                name = f"{label} ({about})" if axes is by_step else None
                axes.plot(x / unit, mean, color=f"C{index}", marker="." if len(x) <= 20 else "", label=name)
                axes.fill_between(x / unit, low, high, color=f"C{index}", alpha=0.2, linewidth=0)
        by_step.set(xlabel="environment steps", ylabel="return")
        by_step.xaxis.set_major_formatter(EngFormatter(sep=""))
        by_time.set(xlabel="minutes")
        for axes in (by_step, by_time):
            axes.grid(alpha=0.3)
        if by_step.lines:
            figure.legend(loc="outside lower center", frameon=False)
        figure.savefig(out, dpi=110)
