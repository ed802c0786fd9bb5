"""The statistics of Agarwal et al. (2021), and their intervals by stratified bootstrap.

Each takes `strata`: for every environment, its scores, [seeds, ...]. Environments weigh the same, whatever their seeds.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

Centre = Literal["mean", "median", "iqm"]
Statistic = Literal["mean", "median", "iqm", "improvement", "gap", "profile"]
Reduction = Callable[[Sequence[np.ndarray]], np.ndarray]
RESAMPLES = 10_000


def summarise(strata: Sequence[np.ndarray], statistic: Centre) -> np.ndarray:
    """Reduce each environment's scores, [seeds, ...], to one figure.

    The mean and the median are of the environments' means, or with one environment of its seeds. The interquartile
    mean is that of all the scores together, without their lowest and highest quarters.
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


def optimality_gap(strata: Sequence[np.ndarray]) -> np.ndarray:
    """How far normalised scores fall short of 1, on average. A score above 1 makes up for no other."""
    return summarise([1 - scores.clip(max=1) for scores in strata], "mean")


def share_above(strata: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """The performance profile: the share of runs that score more than each threshold, [..., thresholds]."""
    return summarise([scores[..., None] > thresholds for scores in strata], "mean")


def improvement(strata: Sequence[np.ndarray]) -> np.ndarray:
    """The chance that a method's run beats a baseline's on a random environment, with a tie as half.

    The first half of `strata` is the method's, and the second the baseline's on the same environments.
    """
    pairs = zip(strata[: len(strata) // 2], strata[len(strata) // 2 :], strict=True)
    wins = [np.stack([(1 + np.sign(score - theirs)).mean(0) / 2 for score in ours]) for ours, theirs in pairs]
    return summarise(wins, "mean")


def interval(strata: Sequence[np.ndarray], statistic: Centre | Reduction, resamples: int = RESAMPLES) -> np.ndarray:
    """The figure and its 95% percentile interval, [figure, low, high]. Seeds are resampled within each stratum."""
    rng = np.random.default_rng(0)
    drawn = [scores[rng.integers(len(scores), size=(len(scores), resamples))] for scores in strata]
    figure, figures = (statistic(one) if callable(statistic) else summarise(one, statistic) for one in (strata, drawn))
    return np.stack([figure, *np.percentile(figures, [2.5, 97.5], axis=0)])


class Estimate(NamedTuple):
    """A figure over seeds, and its 95% interval. One seed, in any environment, gives no interval."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def each_of(cls, strata: Sequence[np.ndarray], statistic: Centre | Reduction) -> list["Estimate"]:
        """One for each figure that the statistic gives, from each environment's scores by seed."""
        figures, varied = interval(strata, statistic).reshape(3, -1).T.tolist(), min(map(len, strata)) > 1
        return [cls(value, low, high) if varied else cls(value, None, None) for value, low, high in figures]
