"""Sums along the steps of a rollout."""

from typing import Any

import numpy as np


def discounted_sums(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """xₜ = termₜ + factorₜ·xₜ₊₁ along the first axis, in log₂(steps) passes over the arrays."""
    sums, factors, span = terms.astype(np.float64), factors.astype(np.float64), 1
    while span < len(sums):
        sums[:-span] += factors[:-span] * sums[span:]
        factors[:-span] *= factors[span:]
        span *= 2
    return sums


def episode_sums(values: np.ndarray, dones: np.ndarray, running: Any) -> tuple[np.ndarray, np.ndarray]:
    """For values of (kind, step, environment): their sums over each episode that ended, and over each unfinished one.

    ``running`` is the second result for the steps before, or None.
    """
    totals = values.cumsum(1, dtype=np.float64)
    if np.shape(running) == totals[:, 0].shape:
        totals += running[:, None]
    envs, steps = dones.T.nonzero()
    at_ends, spent = totals[:, steps, envs], np.zeros_like(totals[:, 0])
    before = np.where(np.diff(envs, prepend=-1) == 0, np.roll(at_ends, 1, axis=1), 0)
    np.add.at(spent.T, envs, (at_ends - before).T)
    return at_ends - before, totals[:, -1] - spent


def standardized(values: np.ndarray) -> np.ndarray:
    """Each column with a mean of 0, and a spread of 1 unless it is constant."""
    values = values - values.mean(0, dtype=np.float64)
    return values / np.maximum(values.std(0), 1e-300)
