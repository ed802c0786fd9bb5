"""Scores each group of seeds, at a step that they all reached."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from noeira_cli.analysis.grouping import RunRecord, SeedSet
from noeira_cli.analysis.statistics import Centre, Estimate
from noeira_cli.errors import UsageError
from noeira_cli.runs.rows import Row, is_evaluation, score_of

RETURN = "eval_return"


@dataclass(frozen=True)
class Scoring:
    """How a run's curve becomes its score, and seeds' scores one figure."""

    metric: str = RETURN
    centre: Centre = "mean"
    until: int | None = None
    """The last step that counts."""
    last: int | None = 1
    """How many of the last points are averaged. None takes the curve's mean height: its area over its length."""
    lower_is_better: bool = False


@dataclass(frozen=True)
class Result:
    """One group's scores. An estimate is None if no run has the metric, or if one's evaluation had no score."""

    group: SeedSet
    step: int | None = None
    """Where the final scores are taken."""
    scores: np.ndarray | None = None
    """Each seed's final score."""
    final: Estimate | None = None
    best: Estimate | None = None
    success: Estimate | None = None
    diverged: tuple[int, int] = (0, 0)
    """The evaluation episodes that diverged, in the final and in the best scores."""
    from_training: bool = False
    """Whether it includes training episodes, from a run with no evaluation yet."""
    partial: bool = False
    """Whether the final score is not that of every run at its end: one stopped early, is still going, or has none."""


def _measured(run: RunRecord, metric: str) -> tuple[str, list[Row]]:
    """The key to read, and the rows that count. Until a run's first evaluation, its training episodes stand in."""
    if metric == RETURN and (evaluations := [row for row in run.rows if is_evaluation(row)]):
        return metric, evaluations
    key = "episode_return" if metric == RETURN else metric
    return key, [row for row in run.rows if isinstance(row.get(key), int | float)]


def curve(run: RunRecord, metric: str) -> np.ndarray:
    """[points, 3] rows of step, time and the metric. An evaluation that had no score gives NaN."""
    key, rows = _measured(run, metric)
    return np.array([(row["step"], row.get("time", 0), row.get(key, np.nan)) for row in rows], float).reshape(-1, 3)


def score_all(groups: Sequence[SeedSet], scoring: Scoring) -> list[Result]:
    """Score each group. On one environment, all areas begin at the first step that every run has measured."""
    starts: dict[str, float] = {}
    for group in groups if scoring.last is None else ():
        firsts = [points[0, 0] for run in group.runs if len(points := curve(run, scoring.metric))]
        starts[group.env] = max([starts.get(group.env, 0), *firsts])
    return [_score(group, scoring, starts.get(group.env, 0)) for group in groups]


def _score(group: SeedSet, scoring: Scoring, start: float) -> Result:
    """Score a group at the last step that counts and that all of its runs have measured."""
    metric, until = scoring.metric, scoring.until
    curves = {id(run): points for run in group.runs if len(points := curve(run, metric))}
    curves = {key: points for key, points in curves.items() if until is None or points[0, 0] <= until}
    runs = [run for run in group.runs if id(run) in curves]
    if not runs:
        return Result(group)
    reach = min(*(points[-1, 0] for points in curves.values()), np.inf if until is None else until)
    shared = set.intersection(*(set(points[points[:, 0] <= reach, 0]) for points in curves.values()))
    step = max(shared, default=reach)

    def over_seeds(values: Sequence[float]) -> np.ndarray:
        by_run = dict(zip(map(id, runs), values, strict=True))
        return np.array([np.mean([by_run[id(run)] for run in repeats]) for repeats in group.by_seed(runs)])

    def estimate(scores: np.ndarray) -> Estimate | None:  # leaving out a seed with no score would flatter the group
        return Estimate.each_of([scores], scoring.centre)[0] if np.isfinite(scores).all() else None

    measured = [_measured(run, metric) for run in runs]
    lasts = [
        max((row for row in rows if row["step"] <= step), key=lambda row: row["step"], default=rows[0])
        for _, rows in measured
    ]
    scores = over_seeds([_run_score(run, curves[id(run)], scoring.last, start, step) for run in runs])
    cut_short = any(run.status != "done" or curves[id(run)][-1, 0] != step for run in runs)
    partial = len(runs) < len(group.runs) or (cut_short if until is None else reach < until) or not shared
    if metric != RETURN:
        return Result(group, int(step), scores, estimate(scores), partial=partial)
    bests = [
        max((row for row in rows if until is None or row["step"] <= until), key=lambda row: row.get(key, -np.inf))
        for key, rows in measured
    ]
    best = estimate(over_seeds([row.get(key, np.nan) for (key, _), row in zip(measured, bests, strict=True)]))
    rates = [row.get("eval_success_rate") for row in lasts]  # once any run has one, a run that has none counts as 0
    success = None if set(rates) == {None} else estimate(over_seeds([rate or 0 for rate in rates]))
    diverged = sum(score_of(row)[1] for row in lasts), sum(score_of(row)[1] for row in bests)
    from_training = any(key != RETURN for key, _ in measured)
    return Result(group, int(step), scores, estimate(scores), best, success, diverged, from_training, partial)


def _run_score(run: RunRecord, points: np.ndarray, last: int | None, start: float, step: float) -> float:
    """The mean of the curve's `last` points up to `step`, or with None its mean height from `start` to `step`."""
    before = points[points[:, 0] < step, 0]
    if last is None:
        if start >= step:
            raise UsageError(
                f"score=area needs steps that all of an environment's runs have measured. {run.folder} is scored at "
                f"step {step:,.0f}, and one curve only begins at {start:,.0f}. Leave the shorter run out."
            )
        steps = np.unique([start, *before[before > start], step])
        return float(np.trapezoid([_value_at(points, at) for at in steps], steps) / (step - start))
    measured = np.unique([*before, step])
    if len(measured) < last:
        raise UsageError(
            f"score=last:{last} needs {last} points, and {run.folder} has {len(measured)} by step {step:,.0f}. "
            "Ask for fewer, or leave that run out."
        )
    return float(np.mean([_value_at(points, at) for at in measured[-last:]]))


def _value_at(points: np.ndarray, step: float) -> float:
    exact = points[points[:, 0] == step, 2]
    return float(exact[-1] if len(exact) else np.interp(step, points[:, 0], points[:, 2]))
