"""What our defaults do to keep a policy exploring, and to tell when the rewards leave it stuck."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_trust.distributed.world import World
from sb3_trust.hybrid.layout import layout_of
from sb3_trust.networks.families import Gaussian, Hybrid, Logits
from sb3_trust.rollout.replay import Replay
from sb3_trust.step.objectives import GaussianReserve
from sb3_trust.step.region import TrustRegion


def entropy_share(region: TrustRegion) -> float:
    """The old policy's entropy over the most that it could be. It is 1 unless all actions are discrete."""
    family = region.network.family
    if not isinstance(family, Logits):
        return 1.0
    outputs = map(region.old.outputs, region.chunks)
    sums: Any = sum(th.stack([family.entropy(x).sum(), family.largest_entropy(x).sum()]) for x in outputs)
    entropy, largest = region.world.mean(sums).tolist()
    return entropy / largest if largest else 1.0


def gaussian_reserve(region: TrustRegion, pull: float, statistics: dict[str, Any]) -> GaussianReserve | None:
    """None unless the policy has a plain Gaussian. Its first noise is noted in ``statistics``."""
    policy, family = region.network.policy, region.network.family
    plain = type(family) is Hybrid or (type(family) is Gaussian and not family.squashed)
    if not plain or getattr(policy, "use_sde", False) or not hasattr(policy, "log_std"):
        return None
    own = slice(-layout_of(policy).n_continuous, None)  # In a hybrid policy, the Gaussian comes last.
    space, now = policy.action_space, region.old.outputs(region.chunks[0])[0, own]
    first = statistics.setdefault("first log_std", region.world.mean(now.clone()).cpu().numpy())
    log_std, low, high = (th.as_tensor(x.ravel()[own]).to(now) for x in (first, space.low, space.high))
    return GaussianReserve(log_std, pull / math.sqrt(len(now)), low, high)


def only_charges_for_effort(replay: Replay, space: spaces.Box, world: World) -> bool:
    """Whether, on every rank, no episode terminates and each reward is a price times minus the action's square."""
    rewards = replay.rewards["reward"][replay.first :]
    charges = rewards.max() <= 0 and not replay.terminated.any()
    if charges:  # The price may drift, as under VecNormalize. Any other term would make it jump.
        effort = np.square(replay.arrays["actions"][replay.first :].clip(space.low.ravel(), space.high.ravel())).sum(2)
        prices = np.log(np.maximum(-rewards, 1e-30) / np.maximum(effort, 1e-30))
        charges = len(prices) > 1 and np.quantile(np.abs(np.diff(prices, axis=0)), 0.9) < 0.02
    return not world.any(not charges)
