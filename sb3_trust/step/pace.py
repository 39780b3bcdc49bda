"""The share of the default radius that an update uses. It follows the returns, and the size of the advantages."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th

from sb3_trust.distributed.world import World
from sb3_trust.rollout.sums import episode_sums

BLOCK_SAMPLES = 4096
BLOCK_EPISODES = 4
"""Returns are compared between blocks of at least this many samples and episodes."""
FACTOR = 0.7
SPREADS = 60
SMALLEST = 0.1
ERRORS = 3
FORGET = 0.2


@dataclass(frozen=True)
class Pace:
    running: Any = None
    """The return of each environment's episode so far."""
    block: Any = (0.0, 0.0, 0.0, 0.0)
    """The open block's samples and episodes, and the sums of their returns and of the squares."""
    best: float = -np.inf
    worst: float = np.inf
    trust: float = 1.0
    """It falls after a block that is clearly worse than the best, and rises after one that beats it."""
    spreads: Any = ()
    """Of the advantages of the last updates. Where they have shrunk, there is less left to gain."""

    def observe(self, rewards: np.ndarray, dones: np.ndarray, continues: bool, spread: float, world: World) -> "Pace":
        (returns,), running = episode_sums(rewards[None], dones, self.running if continues else None)
        own = th.tensor([dones.size, len(returns), returns.sum(), returns @ returns], dtype=th.float64)
        samples, episodes, total, squares = block = self.block + world.size * world.mean(own).numpy()
        new = replace(self, running=running, block=block, spreads=np.append(self.spreads, spread)[-SPREADS:])
        if samples < BLOCK_SAMPLES or episodes < BLOCK_EPISODES:
            return new
        mean = float(total / episodes)
        new = replace(new, block=Pace.block, worst=min(self.worst, mean))
        if mean >= self.best:
            return replace(new, best=mean, trust=min(self.trust / FACTOR, 1))
        error = (max(squares / episodes - mean**2, 0) / (episodes - 1)) ** 0.5
        fell = self.best - mean > max(ERRORS * error, (self.best - new.worst) / 20)
        trust = max(self.trust * FACTOR, SMALLEST) if fell else self.trust
        return replace(new, best=self.best + FORGET * (mean - self.best), trust=trust)

    def share(self) -> float:
        usual = float(np.median(self.spreads))
        return self.trust * (min(max(1.5 * float(self.spreads[-1]) / usual, SMALLEST), 1) if usual else 1)
