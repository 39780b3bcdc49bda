"""A linear objective over an ellipsoid, under a few linear constraints."""

import itertools
import math

import numpy as np


def constrained_step(
    gain: np.ndarray, metric: np.ndarray, rows: np.ndarray, bounds: np.ndarray, stretch: float = math.inf
) -> np.ndarray:
    """The y that maximizes gain·y, subject to yᵀ·metric·y ≤ 1 and rows·y ≤ bounds.

    What the constraints leave of ``gain`` is lengthened at most ``stretch`` times as much as the whole would be: where
    they cancel nearly all of it, the rest is mostly noise.

    If the negative bounds cannot all be met, they are eased together until they can. The optimum lies where some
    constraints hold with equality, so each subset of them is tried: the time doubles with every constraint.
    """
    lengths = np.sqrt(np.maximum(metric.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(metric / np.outer(lengths, lengths))
    basis = (vectors / lengths[:, None])[:, values > 1e-10] / np.sqrt(values[values > 1e-10])
    gain, rows = gain @ basis, rows @ basis  # The ellipsoid is now the unit ball.
    norms = np.linalg.norm(rows, axis=1)
    rows, bounds = rows[norms > 0] / norms[norms > 0, None], np.maximum(bounds[norms > 0] / norms[norms > 0], -1)
    subsets = [list(x) for size in range(len(rows) + 1) for x in itertools.combinations(range(len(rows)), size)]
    for easing in [*0.7 ** np.arange(12), 0]:
        eased = np.where(bounds < 0, easing * bounds, bounds)
        points = (_best_on(gain, rows[subset], eased[subset], stretch) for subset in subsets)
        if feasible := [y for y in points if y @ y <= 1 + 1e-9 and (rows @ y <= eased + 1e-9).all()]:
            return basis @ max(feasible, key=gain.dot)
    return np.zeros(len(metric))


def _best_on(gain: np.ndarray, rows: np.ndarray, bounds: np.ndarray, stretch: float) -> np.ndarray:
    """The best point of the unit ball at which rows·y = bounds."""
    inverse = np.linalg.pinv(rows, 1e-8)
    nearest, free = inverse @ bounds, gain - inverse @ (rows @ gain)
    length = float(np.linalg.norm(free))
    if length <= 1e-8 * np.linalg.norm(gain):
        return nearest
    return nearest + free * min(
        math.sqrt(max(1 - nearest @ nearest, 0)) / length, stretch / float(np.linalg.norm(gain))
    )
