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
ALIKE = 0.005
"""Returns that differ by less than this share of their size, and of all that was gained, leave little to improve."""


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
    headroom: float = 1.0
    """It falls after a block whose returns are all alike, and comes back over four blocks: one mishap says little."""
    ceiling: float = np.inf
    """Just above those returns. An episode that passes it shows that there is more to gain, and restores all."""

    def skip(self, rewards: np.ndarray, dones: np.ndarray, continues: bool) -> Pace:
        """For a rollout that does not count. Its episodes still go on."""
        return replace(self, running=episode_sums(rewards[None], dones, self.running if continues else None)[1])

    def observe(self, rewards: np.ndarray, dones: np.ndarray, continues: bool, spread: float, world: World) -> Pace:
        (returns,), running = episode_sums(rewards[None], dones, self.running if continues else None)
        own = [dones.size, len(returns), returns.sum(), returns @ returns, (returns > self.ceiling).sum()]
        sums = world.size * world.mean(th.tensor(np.array(own, float))).numpy()
        samples, episodes, total, squares = block = self.block + sums[:-1]
        new = replace(self, running=running, block=block, spreads=np.append(self.spreads, spread)[-SPREADS:])
        if sums[-1]:
            new = replace(new, headroom=1.0, ceiling=np.inf)
        if samples < BLOCK_SAMPLES or episodes < BLOCK_EPISODES:
            return new
        mean = float(total / episodes)
        variance = max(float(squares / episodes) - mean**2, 0)
        new = replace(new, block=Pace.block, worst=min(self.worst, mean))
        return new._with_headroom(mean, variance)._with_trust(mean, (variance / (episodes - 1)) ** 0.5)

    def _with_headroom(self, mean: float, variance: float) -> Pace:
        margin, most = ALIKE * min(abs(mean), mean - self.worst), min(4 * self.headroom, 1)
        if variance >= margin**2:
            return replace(self, headroom=most)
        return replace(self, headroom=min(max(variance / margin**2, 0.01), most), ceiling=mean + 2 * margin)

    def _with_trust(self, mean: float, error: float) -> Pace:
        if mean >= self.best:
            return replace(self, best=mean, trust=min(self.trust / FACTOR, 1))
        fell = self.best - mean > max(3 * error, (self.best - self.worst) / 20)
        trust = max(self.trust * FACTOR, SMALLEST) if fell else self.trust
        return replace(self, best=self.best + 0.2 * (mean - self.best), trust=trust)

    def share(self) -> float:
        usual = float(np.median(self.spreads))
        return (
            self.trust * self.headroom * (min(max(1.5 * float(self.spreads[-1]) / usual, SMALLEST), 1) if usual else 1)
        )
