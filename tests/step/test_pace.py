"""The share of the default radius that an update uses."""

import numpy as np
import pytest

from sb3_trust.distributed.world import World
from sb3_trust.rollout.sums import episode_sums
from sb3_trust.step.pace import Pace


def test_episodes_are_summed_across_rollouts():
    dones = np.array([[0, 1], [1, 0], [1, 0]], bool)
    ended, running = episode_sums(np.array([[[1, 10], [2, 20], [4, 40]]]), dones, np.array([[100, 1000]]))
    assert (ended.tolist(), running.tolist()) == ([[103, 4, 1010]], [[0, 60]])


def shares(returns, noise=0.0, spreads=None):
    pace, rng, seen = Pace(), np.random.default_rng(0), []
    for level, spread in zip(returns, spreads or [1.0] * len(returns), strict=True):
        rewards = (level + noise * rng.normal(size=(8, 1))).repeat(512, 0) / 512
        pace = pace.observe(rewards, np.arange(4096)[:, None] % 512 == 511, True, spread, World())
        seen.append(pace.share())
    return seen


def test_a_fall_narrows_the_radius_and_a_new_best_widens_it():
    assert shares([0, 100, 50, 50, 120]) == pytest.approx([1, 1, 0.7, 0.49, 0.7])


def test_a_noisy_plateau_keeps_it_wide():
    assert np.mean(shares([0] + [100] * 30, noise=30)) > 0.7


def test_small_advantages_narrow_it():
    assert shares([1, 2, 3, 4], spreads=[1, 1, 1, 0.2]) == pytest.approx([1, 1, 1, 0.3])
