"""What the defaults do, and that the user's choices win over them."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust import TRPO, AdaptiveKLPPO
from sb3_trust.defaults import suits_gpu
from tests.support import Each, Toy, extractor, log, make, measured_update, same, weights


@pytest.mark.parametrize("kwargs", [{"textbook": True}, {"policy_kwargs": {"log_std_init": 0.0}}])
def test_sb3s_initial_policy_is_one_setting_away(cls, kwargs):
    assert same(weights(make(cls, "box", **kwargs)), weights(make(PPO, "box")))


class Pretrained(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.value_net.bias.data.fill_(3)


def loaded(model, tmp_path):
    model.save(tmp_path / "model")
    return TRPO.load(tmp_path / "model", model.env)


@pytest.mark.parametrize("side, rate", [(3, 2.5e-3), (36, 7.88e-4)])
def test_a_small_board_is_not_an_image(side, rate):
    assert make(observation=spaces.Box(0, 1, (side, side, 2))).learning_rate == pytest.approx(rate, rel=1e-3)


@pytest.mark.parametrize(("length", "gamma"), [(50, 0.99), (250, 0.996), (5000, 0.999)])
def test_the_horizon_follows_the_length_of_an_episode(length, gamma):
    model = make(env=Toy(horizon=length), n_steps=500).learn(2000)
    assert (model.gamma, model.rollout_buffer.gamma) == pytest.approx((gamma, gamma), abs=2e-4)


def test_one_termination_shortens_a_long_horizon_for_good():
    class FallsOnce(Toy):
        def step(self, action):
            observation, reward, _, truncated, info = super().step(action)
            return observation, reward, self.total == 400, truncated, info

    assert make(env=FallsOnce(horizon=5000), n_steps=500).learn(2000).gamma == pytest.approx(0.996)


def test_a_given_horizon_stays_and_edited_advantages_get_the_usual_one():
    def edit(callback):
        callback.model.rollout_buffer.advantages += 1

    given = make(env=Toy(horizon=500), gamma=0.9, gae_lambda=0.5).learn(1000)
    edited = make(env=Toy(horizon=500)).learn(1000, Each(rollout_end=edit))
    assert [(x.rollout_buffer.gamma, x.rollout_buffer.gae_lambda) for x in (given, edited)] == [
        (0.9, 0.5),
        (0.99, 0.95),
    ]


def test_an_unsigned_discrete_observation_trains():
    assert measured_update(make(observation=spaces.Discrete(5, dtype=np.uint8))).mean() > 0


@pytest.mark.parametrize(
    "kwargs, beta",
    [
        ({}, 0.85),
        ({"textbook": True}, 0.9),
        ({"policy_kwargs": {"optimizer_kwargs": {"eps": 1e-5}}}, 0.9),
        ({"policy_kwargs": {"optimizer_class": th.optim.AdamW}}, 0.9),
        ({"policy": Pretrained}, 0.9),
    ],
)
def test_only_the_default_optimizer_is_tuned(kwargs, beta, tmp_path):
    model = make(**kwargs)
    for each in (model, loaded(model, tmp_path)):
        assert each.policy.optimizer.param_groups[0]["betas"] == (beta, 0.999)


def test_the_default_radius_narrows_through_a_run_and_a_given_one_stays():
    model, given = make(), make(target_kl=0.02)
    first = log(model.learn(64), "target_kl")
    assert (first, log(make(n_critic_rollouts=0).learn(64), "target_kl")) == (0.03, 0.015)
    third = 0.015 * (1 + 0.5**0.02) / (1 + 2 / 400)
    assert log(model.learn(128, reset_num_timesteps=False), "target_kl") == pytest.approx(third)
    assert log(model.learn(64), "target_kl") == first
    assert log(given.learn(192), "target_kl") == 0.02


@pytest.mark.parametrize("frozen", [False, True])
def test_the_critic_starts_from_a_pretrained_extractor(cls, frozen):
    layers = extractor(lambda inputs, width: [th.nn.Linear(inputs, width)])
    model = make(cls, policy_kwargs={"features_extractor_class": layers}, learning_rate=0)
    pretrained = layers(model.observation_space)
    model.policy.features_extractor.load_state_dict(pretrained.state_dict())
    model.policy.features_extractor.requires_grad_(not frozen)
    critics = model.learn(64).policy.vf_features_extractor
    assert same(critics.state_dict(), pretrained.state_dict())
    assert all(parameter.requires_grad != frozen for parameter in critics.parameters())


@pytest.mark.parametrize(("width", "n_envs", "expected"), [(64, 1, False), (64, 64, False), (512, 64, True)])
def test_only_large_steps_go_to_a_gpu(width, n_envs, expected):
    assert suits_gpu(make(policy_kwargs={"net_arch": [width, width]}).policy, n_envs) == expected


def test_a_small_update_takes_one_thread_and_gives_the_others_back(cls):
    seen = []

    def note(policy, samples):
        seen.append(th.get_num_threads())
        return th.zeros(())

    th.set_num_threads(2)
    try:
        make(cls, objective_terms={"note": note}).learn(64)
        assert (set(seen), th.get_num_threads()) == ({1}, 2)
    finally:
        th.set_num_threads(1)


def sure_of_itself(model):
    model.policy.action_net.bias.data[0] = 5
    return model


def test_discrete_actions_get_an_entropy_bonus_only_once_they_are_nearly_fixed(cls):
    assert log(make(cls).learn(64), "ent_coef") == 0
    assert log(sure_of_itself(make(cls)).learn(64), "ent_coef") == pytest.approx(0.06)
    assert log(make(cls, "box", policy_kwargs={"log_std_init": -5}).learn(64), "ent_coef") == 0


@pytest.mark.parametrize("kwargs", [{"ent_coef": 0.0}, {"textbook": True}])
def test_that_bonus_can_be_turned_off_and_stays_so_in_a_zip(kwargs, tmp_path):
    assert log(loaded(sure_of_itself(make(**kwargs)), tmp_path).learn(64), "ent_coef") == 0


def test_assigning_the_value_that_a_default_has_makes_it_the_users(tmp_path):
    model = loaded(sure_of_itself(make(env=Toy(horizon=500))), tmp_path)
    model.gamma = 0.99
    assert log(model.learn(256), "ent_coef") > 0 and model.gamma == 0.99
    model.ent_coef = 0.0
    assert log(model.learn(64), "ent_coef") == 0


def test_a_choice_that_masks_have_narrowed_does_not_count_as_fixed():
    class TwoOfMany(Toy):
        def action_masks(self):
            return np.arange(50) < 2

    model = make(env=TwoOfMany(action_space=spaces.Discrete(50)), policy="MaskableMlpPolicy")
    assert log(model.learn(64), "ent_coef") == 0


@pytest.mark.parametrize(("given", "factor"), [({}, 0.1), ({"learning_rate": 2.5e-3}, 1)])
def test_only_the_default_rate_of_a_minibatch_actor_follows_a_small_radius(given, factor):
    rates = []

    def note(policy, samples):
        rates.append(policy.optimizer.param_groups[0]["lr"])
        return th.zeros(())

    model = make(AdaptiveKLPPO, target_kl=0.0003, objective_terms={"note": note}, **given).learn(64)
    assert (min(rates), log(model, "learning_rate")) == pytest.approx((2.5e-3 * factor, 2.5e-3))
