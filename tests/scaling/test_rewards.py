"""Wild rewards, changes of their unit, and rewards that say nothing."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import ALGORITHMS, Each, Toy, collect, log, make, measured_update


def paying(pay, horizon=9, **kwargs):
    """A model whose environment pays ``pay(reward, step)``."""
    env = Toy(horizon=horizon)
    return make(env=gym.wrappers.TransformReward(env, lambda reward: pay(reward, env.total)), gamma=0.9, **kwargs)


def typical_value(model):
    return float(np.abs(collect(model).rollout_buffer.values).mean())


@settings(max_examples=20)
@given(st.sampled_from(ALGORITHMS), st.integers(1, 200), st.sampled_from([-1e4, -1e6, 1e12]))
def test_one_wild_reward_leaves_the_values_plausible(cls, when, size):
    model = paying(lambda reward, step: size if step == when else reward, cls=cls).learn(384)
    assert typical_value(model) < 100


@pytest.mark.parametrize(("before", "after"), [(1e4, 1), (1, 1e4), (1e-5, 1e-5)])
def test_values_follow_the_unit_of_the_rewards(cls, before, after):
    model = paying(lambda reward, step: reward * (before if step < 192 else after), cls=cls).learn(64 * 16)
    assert 1 < typical_value(model) / after < 100


@pytest.mark.parametrize(("reward", "horizon"), [(0, 9), (0, 1000), (-1, 50)])
def test_rewards_that_say_nothing_move_no_actor(cls, reward, horizon):
    model = paying(lambda _, step: reward, horizon, cls=cls)
    for _ in range(3):
        assert not measured_update(model).any()
        assert log(model, "no_step_reason") == "no reward signal"


def test_the_critic_still_learns_a_constant_reward(cls):
    assert typical_value(paying(lambda *_: 1, 50, cls=cls).learn(64 * 20)) == pytest.approx(10, rel=0.25)


def test_the_actor_moves_from_the_first_reward_until_an_episode_has_none(cls):
    model = paying(lambda _, step: step == 100, cls=cls)
    assert [bool(measured_update(model).any()) for _ in range(3)] == [False, True, False]


def test_a_reward_counts_for_a_while_in_a_long_episode():
    model = paying(lambda _, step: step == 10, 1000)
    assert [bool(measured_update(model).any()) for _ in range(8)] == [True] * 7 + [False]


def test_constant_rewards_say_something_if_episodes_can_end_early(cls):
    assert measured_update(paying(lambda *_: 1, cls=cls)).any()


def test_a_callbacks_advantages_are_a_signal(cls):
    def add_bonus(callback):
        callback.model.rollout_buffer.advantages += th.randn(64, 1).numpy()

    assert log(paying(lambda *_: 0, cls=cls).learn(64, Each(rollout_end=add_bonus)), "kl_divergence_loss") > 0


def test_a_policy_that_pays_for_every_step_and_finds_no_way_out_heads_outwards(cls):
    model = make(cls, env=gym.make("MountainCar-v0"), n_steps=400)
    speeds = [
        np.abs(model.learn(1, reset_num_timesteps=False).rollout_buffer.observations[..., 1]).mean() for _ in range(16)
    ]
    assert np.mean(speeds[-4:]) > 1.5 * np.mean(speeds[:2])


def test_a_charge_for_effort_alone_does_not_teach_it_to_stand_still():
    model = make(env=gym.make("MountainCarContinuous-v0"), n_steps=512, policy_kwargs={"net_arch": [16]}).learn(8000)
    assert max(episode["r"] for episode in model.ep_info_buffer) > 50


def test_values_without_a_discount_or_an_end_grow_only_by_the_rewards():
    model = make(env=Toy(horizon=50), gamma=1.0).learn(640)
    assert typical_value(model) < 640


def test_a_large_charge_for_effort_beside_a_task_is_learned_from(cls):
    class Effort(gym.Wrapper):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward / 100 - float(action @ action), *rest

    model = make(cls, env=Effort(gym.make("Pendulum-v1")), n_steps=256)
    before = model.policy.log_std.item()
    assert model.learn(2560).policy.log_std.item() < before - 0.3
