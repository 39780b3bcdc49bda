"""Estimates over seeds and tasks, after Agarwal et al. (2021), "Deep RL at the edge of the statistical precipice"."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile-bootstrap interval of the mean over seeds, the first axis. One seed gives none."""
    missing = np.isnan(values).any(axis=0)
    low, high = _bootstrap([np.nan_to_num(values)], np.mean)
    return np.where(missing, np.nan, low), np.where(missing, np.nan, high)


def interquartile_mean(tasks: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The mean of the middle half of all runs' scores, and its interval. ``tasks`` holds each task's scores."""
    runs = math.lcm(*map(len, tasks))

    def statistic(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        # A task with fewer seeds repeats them, so that all tasks weigh the same.
        repeated = [each.repeat(runs // each.shape[axis], axis) for each in samples]
        pooled = np.concatenate(repeated, axis)
        return stats.trim_mean(pooled, 0.25, axis)

    return _estimate(tasks, statistic)


def probability_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The chance that one of our runs beats one of theirs on a random task, and its interval. A tie counts half."""

    def statistic(*samples: np.ndarray, axis: int = -1) -> np.ndarray:  # SciPy puts the seeds on the last axis.
        leads = []
        for x, y in zip(samples[: len(ours)], samples[len(ours) :], strict=True):
            differences = x[..., None] - y[..., None, :]
            leads.append(np.sign(differences).mean((-2, -1)))
        return (np.mean(leads, axis=0) + 1) / 2

    return _estimate([*ours, *theirs], statistic)


def _estimate(samples: Sequence[np.ndarray], statistic: Callable[..., np.ndarray]) -> tuple[float, float, float]:
    low, high = _bootstrap(samples, statistic)
    return float(statistic(*samples)), float(low), float(high)


def _bootstrap(samples: Sequence[np.ndarray], statistic: Callable[..., np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each sample is resampled by itself. With a sample for each task, that is the stratified bootstrap."""
    if min(map(len, samples)) < 2:
        return np.array(np.nan), np.array(np.nan)
    result = stats.bootstrap(samples, statistic, n_resamples=2000, method="percentile", vectorized=True, rng=0)
    return result.confidence_interval
