"""Backtracking."""

from collections.abc import Callable
from typing import NamedTuple


class Search(NamedTuple):
    fraction: float
    """The share of the step that was accepted: 0 when every trial failed."""
    backtracks: int


def backtrack(accepts: Callable[[float], bool], factor: float, max_trials: int) -> Search:
    """The first of 1, factor, factor², … that ``accepts`` takes. No fraction is tried after it."""
    for trial in range(max_trials):
        if accepts(factor**trial):
            return Search(factor**trial, trial)
    return Search(0.0, max_trials)
