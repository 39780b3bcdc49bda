"""How far each input of a layer is magnified, and how large its weights may be.

An input that varies is brought to a spread of 1, within a limit. The limit is tight until the rollouts have shown
that the best action depends on the input, so one that never mattered cannot take over when it grows or drifts later.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch as th

from sb3_trust.distributed.world import World
from sb3_trust.scaling.statistics import WINDOW, extended, pooled, summary, without_outliers

QUIET = 0.05
"""An input whose spread is under this share of the usual size is hardly magnified. The largest gain is 1 / 2·QUIET."""
QUIET_IF_IT_MATTERS = 5e-5
EVIDENCE = 4.5
"""The standard errors by which an input must correlate with the policy gradient, to be known to matter."""
GROWTH = 1.5
"""How many times further than before an input may reach, before its weights shrink to match."""
TREND = 5.0
"""An input that only rises or only falls, as a counter does, is expected to drift this many times as far."""
SMALL_WEIGHT = 0.25
"""Weights are not shrunk below this root mean square, in units of their input's reach."""


@dataclass(frozen=True)
class Inputs:
    """What is known of the inputs of a layer. The last axis of every array has an entry for each input."""

    window: Any = None
    """The summaries of the recent rollouts."""
    anchor: Any = None
    """The centre that the weights were fitted at."""
    fitted: Any = None
    """For each layer that reads these inputs, the reach that its weights were fitted to."""
    evidence: Any = 0.0
    """Fading sums of input × gradient, and of their squares."""
    matters: Any = False

    @cached_property
    def pooled(self) -> tuple[np.ndarray, np.ndarray]:
        return pooled(self.window)

    def state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def observe(self, values: np.ndarray, gradients: np.ndarray | None, layers: int, world: World) -> Inputs:
        """Add a rollout. ``gradients`` has each sample's policy gradient in a few of the policy's outputs."""
        values = without_outliers(values)
        newest = summary(values, world)
        known = self if self.window is not None and self.window.shape[1:] == newest.shape else Inputs()
        new = replace(known, window=extended(known.window, newest))
        if new.anchor is None or len(new.fitted) != layers:
            centre, spread = new.pooled
            new = replace(new, anchor=centre, fitted=np.tile(spread, (layers, 1)))
        if gradients is None or np.all(new.matters):
            return new
        standard = (values - newest[0]) / np.maximum(newest[1], 1e-300)
        sums = world.mean(
            th.from_numpy(np.stack([gradients.T @ standard, np.square(gradients.T) @ np.square(standard)]))
        )
        evidence = np.array([0.98, 0.98**2])[:, None, None] * new.evidence + world.size * sums.numpy()
        matters = (evidence[0] ** 2 > EVIDENCE**2 * evidence[1]).any(0)
        return replace(new, evidence=evidence, matters=new.matters | matters)

    def scales(self, usual: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each input's centre, spread and gain. ``usual`` is the size of an input that needs no magnifying.

        The gain is spread / (spread² + drift² + quiet²): about 1 / spread for an input that varies, and small for
        one that is nearly still or has left its anchor behind. It is never less than an unscaled input would have.
        """
        centre, spread = self.pooled
        quiet = np.where(self.matters, QUIET_IF_IT_MATTERS, QUIET) * usual + 1e-5 * np.abs(centre)
        reach = self.reach()
        unscaled = 1 / np.maximum(np.maximum(usual, reach), np.abs(centre))
        return centre, spread, np.maximum(spread / (reach**2 + quiet**2), unscaled)

    def reach(self) -> np.ndarray:
        """How far from its anchor each input is typically found, or will be if it keeps moving one way."""
        (centre, spread), moves = self.pooled, np.sign(np.diff(self.window[:, 0], axis=0))
        one_way = (len(self.window) == WINDOW) & (np.abs(moves.sum(0)) == np.maximum(np.abs(moves).sum(0), 2))
        return np.hypot(spread, (centre - self.anchor) * np.where(one_way & ~np.asarray(self.matters), TREND, 1))

    def excess(self, sizes: np.ndarray) -> np.ndarray:
        """By what factor each layer's weights on each input are too large, given their root mean squares."""
        reach = self.reach()
        excess = np.minimum(reach / np.maximum(GROWTH * self.fitted, 1e-30), sizes * reach / SMALL_WEIGHT)
        return np.where(excess > 1.1, excess, 1)

    def after_shrinking(self, before: np.ndarray, after: np.ndarray) -> Inputs:
        """Note that the weights went from these sizes to those. An input that matters is then anchored anew."""
        reach = self.reach()
        fitted = np.where(
            after < before, np.maximum(self.fitted, 1e-30) * before / np.maximum(after, 1e-30), self.fitted
        )
        new = replace(self, fitted=np.minimum(fitted, np.maximum(reach, 0.99 * fitted)))
        settled = new.matters & (new.excess(after) == 1).all(0)
        return replace(new, anchor=np.where(settled, self.pooled[0], self.anchor))
