"""The statistics of Agarwal et al., "Deep RL at the Edge of the Statistical Precipice" (2021).

Each takes one array of scores for each environment, with the runs on the last axis, so their numbers may differ.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 5000
Statistic = Callable[..., Any]


class Estimate(NamedTuple):
    """A value or array, and the ends of its 95% interval. Those are NaN where there are too few runs."""

    value: Any
    low: Any
    high: Any


def each_mean(scores: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack([each.mean(-1) for each in scores])


def mean(*scores: np.ndarray) -> Any:
    return each_mean(scores).mean(0)


def median(*scores: np.ndarray) -> Any:
    """Of the environments' means."""
    return np.median(each_mean(scores), axis=0)


def interquartile_mean(*scores: np.ndarray) -> Any:
    """Of all runs together."""
    return stats.trim_mean(np.concatenate(scores, axis=-1), 0.25, axis=-1)


def optimality_gap(*scores: np.ndarray) -> Any:
    """How far runs fall short of a score of 1, on average."""
    return 1 - mean(*(np.minimum(each, 1) for each in scores))


def probability_of_improvement(*scores: np.ndarray) -> Any:
    """That a run of one method beats a run of another in the same environment. First all of one's, then the other's."""
    pairs = zip(scores[: len(scores) // 2], scores[len(scores) // 2 :], strict=True)
    return np.mean([share_of_wins(x, y) for x, y in pairs], axis=0)


def share_of_wins(x: np.ndarray, y: np.ndarray) -> Any:
    """Of all pairs, with a tie as half. This is Mann and Whitney's U, so it needs a sort and not every pair."""
    ours, theirs = x.shape[-1], y.shape[-1]
    ranks = stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1)
    return (ranks[..., :ours].sum(-1) - ours * (ours + 1) / 2) / (ours * theirs)


def profile(thresholds: np.ndarray) -> Statistic:
    """The share of runs above each threshold."""
    return lambda *scores: mean(*(np.less.outer(thresholds, each) for each in scores))


AGGREGATES: dict[str, Statistic] = {
    "Mean": mean,
    "Median": median,
    "IQM": interquartile_mean,
    "Optimality gap": optimality_gap,
}


def estimate(statistic: Statistic, scores: Sequence[np.ndarray], resamples: int = RESAMPLES) -> Estimate:
    """With a stratified percentile bootstrap: the runs of each array are redrawn apart from the others'."""
    value = statistic(*scores)
    if min(each.shape[-1] for each in scores) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    with warnings.catch_warnings(action="ignore", category=stats.DegenerateDataWarning):
        found = stats.bootstrap(
            scores,
            lambda *drawn, axis: statistic(*drawn),
            n_resamples=resamples,
            batch=500,
            axis=-1,
            method="percentile",
            rng=np.random.default_rng(0),
        )
    return Estimate(value, *found.confidence_interval)


def mean_curve(curves: Sequence[tuple[Sequence[float], Sequence[float]]]) -> tuple[np.ndarray, Estimate]:
    """From each run's x and y. It spans only the range that every run covers, and is empty if there is none."""
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.linspace(first, last, max(len(x) for x, _ in curves) if first < last else int(first == last))
    if not len(grid):
        return grid, Estimate(grid, grid, grid)
    return grid, estimate(mean, [np.stack([np.interp(grid, x, y) for x, y in curves], axis=1)], RESAMPLES // 5)
