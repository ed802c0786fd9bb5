"""Scores over seeds and environments, with stratified bootstrap intervals, as in Agarwal et al. (2021)."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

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
