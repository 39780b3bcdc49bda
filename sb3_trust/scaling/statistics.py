"""The centre and spread of a stream of rollouts. Outliers do not move them, and lasting changes do."""

import math

import numpy as np
import torch as th

from sb3_trust.distributed.world import World

WINDOW = 7
"""Statistics are medians over this many rollouts, so a change counts once it has lasted for four."""
OUTLIERS = 0.02
"""The share of a rollout, at each end, that may be outliers."""
REACH = 5.0
"""How many spreads from the centre a value may lie. An input that is rarely active gets a wider spread for it."""


def without_outliers(values: np.ndarray) -> np.ndarray:
    """``values``, in which those far outside the bulk of their column are replaced by its median.

    A column whose bulk is constant has no outliers: its rare values are all that it says.
    """
    deviations = values - values.mean(0)
    suspects = np.flatnonzero(np.abs(deviations).max(0) ** 2 > 20 * np.square(deviations).mean(0))
    if not len(suspects):
        return values
    columns, few = values.T[suspects], math.ceil(OUTLIERS * len(values))
    low, median, high = np.sort(columns)[:, [few, len(values) // 2, -1 - few], None].swapaxes(0, 1)
    outside = (np.abs(columns - (high + low) / 2) > 3.5 * (high - low)) & (high > low)
    if outside.any():
        values = values.copy()
        values.T[suspects] = np.where(outside, median, columns)
    return values


def summary(values: np.ndarray, world: World) -> np.ndarray:
    """The centre and the spread of each column, over all ranks."""
    own = np.stack([values.mean(0), values.var(0), values.min(0), values.max(0)])
    means, variances, lows, highs = world.stack(th.from_numpy(own)).numpy().swapaxes(0, 1)
    centre = means.mean(0)
    furthest = np.maximum(highs.max(0) - centre, centre - lows.min(0))
    return np.stack([centre, np.maximum(np.sqrt(variances.mean(0) + means.var(0)), furthest / REACH)])


def extended(window: np.ndarray | None, newest: np.ndarray) -> np.ndarray:
    """The window with one more rollout. It starts afresh if the earlier ones have another shape."""
    if window is None or window.shape[1:] != newest.shape:
        return newest[None]
    return np.concatenate([window[1 - WINDOW :], newest[None]])


def pooled(window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and spread of a window of summaries. The spread includes the centre's moves between rollouts."""
    centres, spreads = window.swapaxes(0, 1)
    centre = _lower_median(centres)
    return centre, _lower_median(np.hypot(spreads, centres - centre))


def _lower_median(rows: np.ndarray) -> np.ndarray:
    """Never a mean of two, of which one might be wild."""
    return np.sort(rows, axis=0)[(len(rows) - 1) // 2]
