"""Scores each group of seeds at a step that they all reached, and each method over all environments.

Intervals are by stratified bootstrap, as in Agarwal et al. (2021).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from noeira_cli.analysis.grouping import RunRecord, SeedSet
from noeira_cli.runs.rows import Row, is_evaluation, score_of

Statistic = Literal["mean", "median", "iqm"]
RESAMPLES = 10_000


def summarise(strata: Sequence[np.ndarray], statistic: Statistic) -> np.ndarray:
    """Reduce each environment's scores, [seeds, ...], to one figure.

    The mean and the median are of the environments' means, or with one environment of its seeds. The interquartile
    mean is that of all the scores together, without their lowest and highest quarters. In each, every environment
    weighs the same, however many seeds it has.
    """
    if statistic == "iqm":
        return _interquartile_mean(strata)
    values = strata[0] if len(strata) == 1 else np.stack([scores.mean(0) for scores in strata])
    return values.mean(0) if statistic == "mean" else np.median(values, axis=0)


def _interquartile_mean(strata: Sequence[np.ndarray]) -> np.ndarray:
    """A quarter is rounded down to a whole number of runs. With unequal counts, the cut may divide a run's weight."""
    scores = np.concatenate(strata)
    if len({len(own) for own in strata}) == 1:
        return np.sort(scores, axis=0)[len(scores) // 4 : len(scores) - len(scores) // 4].mean(0)
    order, cut = scores.argsort(0), len(scores) // 4 / len(scores)
    weights = np.concatenate([np.full(len(own), 1 / (len(own) * len(strata))) for own in strata])[order]
    kept = np.diff(weights.cumsum(0).clip(cut, 1 - cut), axis=0, prepend=cut)
    return (kept * np.take_along_axis(scores, order, 0)).sum(0) / kept.sum(0)


def interval(strata: Sequence[np.ndarray], statistic: Statistic, resamples: int = RESAMPLES) -> np.ndarray:
    """The figure and its 95% percentile interval, [figure, low, high]. Seeds are resampled within each environment."""
    rng = np.random.default_rng(0)
    drawn = [scores[rng.integers(len(scores), size=(len(scores), resamples))] for scores in strata]
    return np.stack([summarise(strata, statistic), *np.percentile(summarise(drawn, statistic), [2.5, 97.5], axis=0)])


RETURN = "eval_return"


class Estimate(NamedTuple):
    """A figure over seeds, and its 95% interval. One seed, in any environment, gives no interval."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, strata: Sequence[np.ndarray], statistic: Statistic) -> "Estimate":
        """From each environment's scores by seed."""
        value, low, high = interval(strata, statistic).tolist()
        return cls(value, low, high) if all(len(scores) > 1 for scores in strata) else cls(value, None, None)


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


@dataclass(frozen=True)
class Aggregate:
    """One method's normalised score over all environments."""

    method: str
    estimate: Estimate
    partial: bool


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


def score(group: SeedSet, metric: str, statistic: Statistic, until: int | None = None) -> Result:
    """Score a group at the last step, up to `until`, that all of its runs have measured."""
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
        return Estimate.of([scores], statistic) if np.isfinite(scores).all() else None

    measured = [_measured(run, metric) for run in runs]
    lasts = [
        max((row for row in rows if row["step"] <= step), key=lambda row: row["step"], default=rows[0])
        for _, rows in measured
    ]
    scores = over_seeds([_value_at(curves[id(run)], step) for run in runs])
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


def _value_at(points: np.ndarray, step: float) -> float:
    exact = points[points[:, 0] == step, 2]
    return float(exact[-1] if len(exact) else np.interp(step, points[:, 0], points[:, 2]))


def score_ranges(results: Sequence[Result], metric: str) -> dict[str, tuple[float, float]]:
    """For each environment, the lowest and the highest value of the metric in any of its runs."""
    seen: dict[str, list[np.ndarray]] = {}
    for result in results:
        seen.setdefault(result.group.env, []).extend(curve(run, metric)[:, 2] for run in result.group.runs)
    finite = {env: values[np.isfinite(values)] for env, parts in seen.items() if len(values := np.concatenate(parts))}
    return {env: (float(values.min()), float(values.max())) for env, values in finite.items() if len(values)}


def aggregate(
    results: Sequence[Result], ranges: Mapping[str, tuple[float, float]], statistic: Statistic
) -> list[Aggregate]:
    """Put each environment's `ranges` at 0 and 1, and score the methods that have a result on every one."""
    aggregates = []
    for method in dict.fromkeys(result.group.method for result in results):
        own = {one.group.env: one for one in results if one.group.method == method and one.final is not None}
        if own.keys() >= ranges.keys():
            strata = [(np.asarray(own[env].scores) - low) / (high - low or 1) for env, (low, high) in ranges.items()]
            partial = any(own[env].partial or own[env].from_training for env in ranges)
            aggregates.append(Aggregate(method, Estimate.of(strata, statistic), partial))
    return aggregates
