"""Scores each method over all environments, from normalised scores."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from noeira_cli.analysis.comparison import Result, Scoring, curve
from noeira_cli.analysis.statistics import Estimate, Statistic, improvement, optimality_gap, share_above
from noeira_cli.errors import UsageError, suggest

Ranges = Mapping[str, tuple[float, float]]
"""For each environment, the scores that count as 0 and 1."""
TABLE_THRESHOLDS = (0.25, 0.5, 0.75)
"""The points of a profile that tables show."""


@dataclass(frozen=True)
class Aggregate:
    """One method's figure over all environments. A profile has one for each threshold."""

    method: str
    estimate: Estimate
    partial: bool
    threshold: float | None = None


def score_ranges(results: Sequence[Result], scoring: Scoring) -> Ranges:
    """For each environment, the worst and the best value of the metric in any of its runs."""
    seen: dict[str, list[np.ndarray]] = {}
    for result in results:
        seen.setdefault(result.group.env, []).extend(curve(run, scoring.metric)[:, 2] for run in result.group.runs)
    finite = {env: values[np.isfinite(values)] for env, parts in seen.items() if len(values := np.concatenate(parts))}
    ranges = {env: (float(values.min()), float(values.max())) for env, values in finite.items() if len(values)}
    return {env: ends[::-1] for env, ends in ranges.items()} if scoring.lower_is_better else ranges


def normalised(scores: np.ndarray, ends: tuple[float, float]) -> np.ndarray:
    """Put the two `ends` at 0 and 1."""
    return (scores - ends[0]) / (ends[1] - ends[0] or 1)


def on_every_env(results: Sequence[Result], ranges: Ranges) -> dict[str, list[Result]]:
    """The methods that have a score on each environment of `ranges`, with their results in that order."""
    scored = {(one.group.method, one.group.env): one for one in results if one.final is not None}
    complete = (method for method, _ in scored if all((method, env) in scored for env in ranges))
    return {method: [scored[method, env] for env in ranges] for method in complete}


def aggregate(results: Sequence[Result], ranges: Ranges, statistic: Statistic, baseline: str | None) -> list[Aggregate]:
    """Score the methods that have a result on every environment. A `baseline` is not scored against itself."""
    methods = on_every_env(results, ranges)
    if baseline is not None and baseline not in methods:
        advice = suggest(baseline, methods, "baseline=") if methods else "No group has."
        raise UsageError(f"baseline={baseline} is not a group that has a score on every environment. {advice}")
    strata = {
        method: [normalised(np.asarray(one.scores), ranges[one.group.env]) for one in own]
        for method, own in methods.items()
    }
    seen = np.concatenate([[0, 1], *(scores for own in strata.values() for scores in own)])
    thresholds = np.union1d(np.linspace(seen.min(), seen.max(), 101).round(12), TABLE_THRESHOLDS)
    aggregates = []
    for method in (method for method in methods if method != baseline):
        partial = any(one.partial or one.from_training for one in methods[method] + methods.get(baseline or method, []))
        if statistic == "profile":
            shares = Estimate.each_of(strata[method], functools.partial(share_above, thresholds=thresholds))
            aggregates += [
                Aggregate(method, one, partial, float(at)) for one, at in zip(shares, thresholds, strict=True)
            ]
            continue
        if statistic == "improvement":
            assert baseline is not None
            (estimate,) = Estimate.each_of(strata[method] + strata[baseline], improvement)
        else:
            (estimate,) = Estimate.each_of(strata[method], optimality_gap if statistic == "gap" else statistic)
        aggregates.append(Aggregate(method, estimate, partial))
    return aggregates
