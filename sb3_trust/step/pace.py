"""The share of the default radius that an update uses. It follows the returns, and the size of the advantages."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th

from sb3_trust.distributed.world import World
from sb3_trust.rollout.replay import episode_sums

BLOCK_SAMPLES = 4096
BLOCK_EPISODES = 4
"""Returns are compared between blocks of at least this many samples and episodes."""
FACTOR = 0.7
SPREADS = 60
SMALLEST = 0.1


@dataclass(frozen=True)
class Pace:
    running: Any = None
    """The return of each environment's episode so far."""
    block: Any = (0.0, 0.0, 0.0)
    """The samples, episodes and summed returns of the open block."""
    best: float = -np.inf
    trust: float = 1.0
    """It widens after a block that beat the best so far, and narrows after one that did not."""
    spreads: Any = ()
    """Of the advantages of the last updates. Where they have shrunk, there is less left to gain."""

    def observe(self, rewards: np.ndarray, dones: np.ndarray, continues: bool, spread: float, world: World) -> "Pace":
        ended, running = episode_sums(rewards[None], dones, self.running if continues else None)
        own = th.tensor([dones.size, dones.sum(), ended.sum()], dtype=th.float64)
        samples, episodes, total = block = self.block + world.size * world.mean(own).numpy()
        new = replace(self, running=running, block=block, spreads=np.append(self.spreads, spread)[-SPREADS:])
        if samples < BLOCK_SAMPLES or episodes < BLOCK_EPISODES:
            return new
        mean, new = float(total / episodes), replace(new, block=Pace.block)
        if mean >= self.best:
            return replace(new, best=mean, trust=min(self.trust / FACTOR, 1))
        return replace(new, best=self.best + 0.2 * (mean - self.best), trust=max(self.trust * FACTOR, SMALLEST))

    def share(self) -> float:
        usual = float(np.median(self.spreads))
        return self.trust * (min(max(float(self.spreads[-1]) / usual, SMALLEST), 1) if usual else 1)
