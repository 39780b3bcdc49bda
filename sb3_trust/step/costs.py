"""The mean cost of an episode: its estimate, and how hard an update must push to keep it under its limit."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th

from sb3_trust.distributed.world import World
from sb3_trust.rollout.sums import episode_sums
from sb3_trust.step.constraints import Constraint

WINDOW_SAMPLES = 3072
WINDOW_EPISODES = 12
"""The estimate covers this many samples or episodes, whichever is less: a longer window would lag the policy."""
FIRST_MARGIN = 0.2


@dataclass(frozen=True)
class Budget:
    """What is known of one cost."""

    running: Any = 0.0
    """The cost and the length of each environment's episode so far, as two rows."""
    recent: Any = ()
    """For the last rollouts, newest first: the cost of a step, and the number, cost and length of ended episodes."""
    length: float = 0.0
    """The mean length of an episode."""
    estimate: float = 0.0
    margin: float | None = None
    """The share of the limit that is kept free. None until the cost has been within the limit."""
    pressure: float = 0.0
    """From 0 to 1: what past updates have shown to be needed, besides the predicted change, to hold the cost."""

    def observe(self, costs: np.ndarray, dones: np.ndarray, continues: bool, world: World) -> Budget:
        """Add a rollout, given as (step, environment)."""
        steps = len(costs)
        ended, running = episode_sums(
            np.stack([costs, np.ones_like(costs)]), dones, self.running if continues else None
        )
        own = th.tensor([costs.mean(), dones.sum(), *ended.sum(1), running[1].mean()], dtype=th.float64)
        *newest, unfinished = world.mean(own).tolist()
        recent = [tuple(newest), *self.recent]

        rollouts = max(min(WINDOW_SAMPLES, WINDOW_EPISODES * self.length) / (costs.size * world.size), 1)
        _, count, _, length = np.sum(recent[: math.ceil(max(rollouts, self.length / steps))], axis=0)
        length = max(length / count if count else self.length, unfinished if not count else 0)
        # A whole number of episodes, so that a cost that comes at one stage of them is counted as often as it comes.
        span = math.ceil(rollouts * steps / length) * length / steps
        recent = recent[: math.ceil(2 * span)]
        weights = np.clip(span - np.arange(len(recent)), 0, 1)
        estimate = length * float(np.average([rate for rate, *_ in recent], weights=weights))
        return replace(self, running=running, recent=recent, length=length, estimate=estimate)

    def mean_episode_cost(self) -> float:
        """Of the episodes that ended lately."""
        _, count, cost, _ = np.sum(self.recent, axis=0)
        return float(cost / count) if count else math.nan

    def steer(self, limit: float, advantages: th.Tensor, start: float) -> tuple[Budget, Constraint]:
        """The constraint on the cost's surrogate, which is ``start`` now, and is for one step.

        The surrogate's prediction is noisy and too hopeful, so a controller corrects it from the costs that follow.
        It aims below the limit by a margin, which settles where one estimate in seventeen is over the limit.
        """
        over, margin = self.estimate > limit, self.margin
        if margin is not None or not over:
            margin = min(max((margin or FIRST_MARGIN) + (0.024 if over else -0.0015), 0.02), 0.5)
        target = limit * (1 - (margin or FIRST_MARGIN))
        error = (target - self.estimate) / (limit / 2 or abs(self.estimate) or 1)
        if not (limit or self.estimate):
            error = 0.5  # A limit of 0 is met, and there is no distance to measure.
        pressure = min(max(self.pressure - 0.05 * error, 0), 1)
        room = max(limit - self.estimate, 0) / self.length
        share = min(max(error - pressure, -1), 1)
        constraint = Constraint(room / 2, share, start + room, over, advantages)
        return replace(self, margin=margin, pressure=pressure), constraint
