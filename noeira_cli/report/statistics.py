"""Scores over seeds and environments, with stratified bootstrap intervals, as in Agarwal et al. (2021)."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

Statistic = Literal["mean", "median", "iqm"]
RESAMPLES = 10_000


def summarise(strata: Sequence[np.ndarray], statistic: Statistic) -> np.ndarray:
    """Reduce each environment's scores, [seeds, ...], to one figure.

    The mean and the median are of the environments' means, or with one environment of its seeds. The interquartile
    mean is that of all the scores together, without their lowest and highest quarters.
    """
    if statistic == "iqm":
        ordered = np.sort(np.concatenate(strata), axis=0)
        return ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4].mean(0)
    values = strata[0] if len(strata) == 1 else np.stack([scores.mean(0) for scores in strata])
    return values.mean(0) if statistic == "mean" else np.median(values, axis=0)


def interval(strata: Sequence[np.ndarray], statistic: Statistic, resamples: int = RESAMPLES) -> np.ndarray:
    """The figure and its 95% percentile interval, [figure, low, high]. Seeds are resampled within each environment."""
    rng = np.random.default_rng(0)
    drawn = [scores[rng.integers(len(scores), size=(len(scores), resamples))] for scores in strata]
    return np.stack([summarise(strata, statistic), *np.percentile(summarise(drawn, statistic), [2.5, 97.5], axis=0)])
