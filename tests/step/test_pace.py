"""The share of the default radius that an update uses."""

import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

from sb3_trust.distributed.world import World
from sb3_trust.rollout.sums import episode_sums
from sb3_trust.step.pace import Pace
from tests.support import Toy, make


def test_episodes_are_summed_across_rollouts():
    dones = np.array([[0, 1], [1, 0], [1, 0]], bool)
    ended, running = episode_sums(np.array([[[1, 10], [2, 20], [4, 40]]]), dones, np.array([[100, 1000]]))
    assert (ended.tolist(), running.tolist()) == ([[103, 4, 1010]], [[0, 60]])


def shares(returns, noise=0.0, spreads=None):
    pace, rng, seen = Pace(), np.random.default_rng(0), []
    for level, spread in zip(returns, spreads or [1.0] * len(returns), strict=True):
        rewards = (level + np.reshape(noise, (-1, 1))[len(seen) % np.size(noise)] * rng.normal(size=(8, 1))).repeat(
            512, 0
        ) / 512
        pace = pace.observe(rewards, np.arange(4096)[:, None] % 512 == 511, True, spread, World())
        seen.append(pace.share())
    return seen


def test_a_fall_narrows_the_radius_and_a_new_best_widens_it():
    assert shares([0, 100, 50, 50, 120], noise=2) == pytest.approx([1, 1, 0.7, 0.49, 0.7])


def test_a_noisy_plateau_keeps_it_wide():
    assert np.mean(shares([0] + [100] * 30, noise=30)) > 0.7


def test_small_advantages_narrow_it():
    assert shares([1, 2, 3, 4], noise=0.1, spreads=[1, 1, 1, 0.2]) == pytest.approx([1, 1, 1, 0.3])


def test_returns_that_are_all_alike_nearly_stop_it_and_it_comes_back_slowly():
    seen = shares([0, 100] + [90] * 4, noise=[0, 0, 4, 4, 4, 4])
    assert seen[:2] == pytest.approx([1, 0.01])
    assert np.all(np.array(seen[2:]) <= [0.04, 0.16, 0.64, 1]) and seen[-1] > 0.2


def test_one_better_episode_ends_such_a_stop_at_once():
    pace, ends = Pace(), np.ones((4096, 1), bool)
    for level in (-700.0, -200.0):
        pace = pace.observe(np.full((4096, 1), level), ends, True, 1.0, World())
    after = [pace.observe(np.array([[x]]), ends[:1], True, 1.0, World()).share() for x in (-300.0, -200.0, -150.0)]
    assert after == [0.01, 0.01, 1]


def test_a_large_constant_in_the_returns_does_not_stop_it():
    assert shares([1e6, 1e6 + 10, 1e6 + 20], noise=1) == [1, 1, 1]


def test_an_episode_is_summed_through_rollouts_whose_rewards_say_nothing():
    env = TransformReward(Toy(horizon=1000), lambda _: 1.0 + (env.unwrapped.time == 990))
    assert make(env=env).learn(1024)._statistics["pace"]["block"][1:3].tolist() == [1, 1001]
