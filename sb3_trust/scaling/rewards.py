"""The unit of returns, the largest value that the rewards can explain, and whether they say anything at all."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th

from sb3_trust.distributed.world import World
from sb3_trust.rollout.buffers import Collected
from sb3_trust.scaling.statistics import WINDOW, extended, pooled


@dataclass(frozen=True)
class Rewards:
    """What is known of the rewards themselves."""

    sizes: Any = None
    """The largest absolute reward of each recent span of rollouts. A span ends with a rollout that ends an episode."""
    span_is_open: bool = False
    last: float | None = None
    """The last reward."""
    patience: int = 0
    """For how many rollouts the last sign that actions matter still counts. At 0, advantages are the critic's noise."""
    can_terminate: bool = False
    """Whether any episode has ended for good, and not just run out of time."""

    def observe(self, collected: Collected | None, world: World) -> Rewards:
        """Add a rollout. With None the user made the advantages, from rewards that we have not seen."""
        own: list[Any] = [0.0] * 5 + [1.0]
        if collected is not None:
            rewards, dones = collected.rewards, collected.dones
            own = [-rewards.min(), rewards.max(), rewards[-1, 0], dones.any(), (dones & ~collected.truncated).any(), 0]
        negated, high, last, ended, terminated, unknown = world.stack(th.tensor(np.array(own, float))).amax(0).tolist()
        if unknown:
            return Rewards(patience=1, can_terminate=self.can_terminate)
        # Equal rewards still rank episodes if these can end early. An unfinished episode may yet be rewarded.
        signal = -negated < high or self.last not in (None, high) or (terminated and high != 0)
        patience = WINDOW if signal else 0 if ended else max(self.patience - 1, 0)
        size = np.array(max(negated, high))
        if self.span_is_open:
            sizes, is_open = np.append(self.sizes[:-1], max(self.sizes[-1], size)), not ended
        else:
            sizes, is_open = extended(self.sizes, size) if size else self.sizes, bool(size and not ended)
        return Rewards(sizes, is_open, last, patience, self.can_terminate or bool(terminated))

    @property
    def has_signal(self) -> bool:
        return self.patience > 0

    @property
    def are_known(self) -> bool:
        """Whether the newest rollout's advantages, on every rank, are those of the rewards that we saw."""
        return self.last is not None

    def largest_value(self, gamma: float) -> float:
        """The discounted sum of the largest reward that two recent spans have shown."""
        if not self.are_known or gamma == 1:
            return math.inf
        return 0.0 if self.sizes is None else float(np.sort(self.sizes)[-2:][0]) / (1 - gamma)


@dataclass(frozen=True)
class Returns:
    """What is known of the critic's targets."""

    window: Any = None

    def observe(self, newest: np.ndarray) -> Returns:
        return replace(self, window=extended(self.window, newest))

    def unit(self, largest_value: float) -> float:
        """Their spread, or a small share of their size where they hardly vary. 0 if there has been no reward."""
        centre, spread = (float(x[0]) for x in pooled(self.window))
        return min(max(spread, abs(centre) / 200), largest_value)
