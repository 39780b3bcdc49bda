"""What the defaults do, and that the user's choices win over them."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust import TRPO, AdaptiveKLPPO
from sb3_trust.policy.descent import PenalizedLoss
from tests.support import Toy, collect, log, make, measured_update, same, weights

UNBOUNDED = spaces.Box(-np.inf, np.inf, (3,))


def test_updates_do_not_depend_on_units(cls):
    """The same rollouts, with observations and rewards in other units, give the same policy."""
    scale, offset = np.float32([1e-3, 1, 300]), np.float32([0, 20, -100])
    plain, scaled = (make(cls, "box", UNBOUNDED) for _ in range(2))
    for model in (plain, scaled):
        model.policy.action_net.weight.data.zero_()
        model._mark_untouched(True)
    for update in range(3):
        source, buffer = collect(plain).rollout_buffer, collect(scaled).rollout_buffer
        buffer.observations, buffer.actions = source.observations * scale + offset, source.actions
        buffer.advantages, buffer.returns = 500 * source.advantages, 500 * source.returns
        for model in (plain, scaled):
            th.manual_seed(update)
            model.train()
    inputs = [th.tensor(each.observations[:, 0]) for each in (source, buffer)]
    means = [model.policy.get_distribution(x).mode() for model, x in zip((plain, scaled), inputs, strict=True)]
    th.testing.assert_close(*means, atol=2e-3, rtol=0)
    assert means[0].std(0).min() > 2e-3
    values = plain.policy.predict_values(inputs[0]), scaled.policy.predict_values(inputs[1]) / 500
    th.testing.assert_close(*values, atol=2e-2, rtol=0)


def test_exploration_fits_the_action_bounds():
    space = spaces.Box(np.float32([10, -0.01, -1e9, -1]), np.float32([30, 0.01, 1e9, 1]))
    distribution = TRPO("MlpPolicy", Toy(action_space=space)).policy.get_distribution(th.zeros(1, 3)).distribution
    th.testing.assert_close(distribution.loc[0], th.tensor([20.0, 0, 0, 0]))
    th.testing.assert_close(distribution.scale[0], th.tensor([5, 0.005, 0.5, 0.5]))


@pytest.mark.parametrize("kwargs", [{"textbook": True}, {"policy_kwargs": {"log_std_init": 0.0}}])
def test_sb3s_initial_policy_is_one_setting_away(cls, kwargs):
    assert same(weights(make(cls, "box", **kwargs)), weights(make(PPO, "box")))


class Pretrained(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.value_net.bias.data.fill_(3)


def edited(model, tmp_path):
    model.policy.value_net.bias.data += 1
    return model


def given(model, tmp_path):
    model.set_parameters(model.get_parameters())
    return model


def loaded(model, tmp_path):
    model.save(tmp_path / "model")
    return TRPO.load(tmp_path / "model", model.env)


def built_by_the_user(model, tmp_path):
    return make(policy=Pretrained, n_critic_updates=0)


@pytest.mark.parametrize("touch", [None, edited, given, loaded, built_by_the_user])
def test_only_untouched_weights_are_started_afresh(touch, tmp_path):
    model = make(n_critic_updates=0)
    model = touch(model, tmp_path) if touch else model
    before = weights(model)["mlp_extractor.value_net.0.weight"]
    assert th.equal(model.learn(64).policy.mlp_extractor.value_net[0].weight, before) == bool(touch)


def test_a_constant_or_rare_feature_does_not_blow_up(cls):
    env = Toy(UNBOUNDED)
    env = gym.wrappers.TransformObservation(env, lambda x: np.float32([x[0], 7, env.unwrapped.total == 3]), None)
    model = make(cls, env=env)
    assert 0 < measured_update(model).mean() < 0.05
    assert model.policy.mlp_extractor.policy_net[0].weight.abs().max() < 2


def waking(quiet_steps):
    """The last feature rests at 0.5 with a slight jitter, and then moves as the others do."""
    env = Toy(UNBOUNDED)

    def observe(x):
        return np.float32([*x[:2], 0.5 + x[2] * (1e-5 if env.total <= quiet_steps else 1)])

    return gym.wrappers.TransformObservation(env, observe, None)


def test_weights_on_a_feature_that_wakes_up_shrink_within_the_radius(cls):
    model = make(cls, env=waking(64), target_kl=0.05).learn(64)
    layers = model.policy.mlp_extractor.policy_net[0], model.policy.mlp_extractor.value_net[0]
    assert all(layer.weight[:, 2].abs().max() > 1000 for layer in layers)
    for _ in range(8):
        kl = measured_update(model).mean()
        assert kl == pytest.approx(log(model, "kl_divergence_loss"), rel=0.02)
        assert kl <= (0.05 if cls is TRPO else 0.15)
    assert all(max(layer.weight.abs().max(), layer.bias.abs().max()) < 5 for layer in layers)


def test_large_weights_stay_on_a_feature_that_keeps_its_scale():
    model = make(env=waking(0), n_critic_updates=0)
    model.policy.mlp_extractor.value_net[0].weight.data *= 1000
    before = weights(model)["mlp_extractor.value_net.0.weight"]
    assert th.equal(model.learn(256).policy.mlp_extractor.value_net[0].weight, before)


@pytest.mark.parametrize("side, rate", [(3, 3e-3), (36, 5e-4)])
def test_a_small_board_is_not_an_image(side, rate):
    assert make(observation=spaces.Box(0, 1, (side, side, 2))).learning_rate == rate


@pytest.mark.parametrize(
    "dimensions, kwargs, expected", [(6, {}, (0.995, 0.96)), (7, {}, (0.99, 0.92)), (7, {"gamma": 0.9}, (0.9, 0.92))]
)
def test_many_actions_get_a_shorter_horizon(dimensions, kwargs, expected):
    buffer = make(env=Toy(action_space=spaces.Box(-1, 1, (dimensions,))), **kwargs).rollout_buffer
    assert (buffer.gamma, buffer.gae_lambda) == expected


def test_an_unsigned_discrete_observation_trains():
    assert measured_update(make(observation=spaces.Discrete(5, dtype=np.uint8))).mean() > 0


def test_the_default_radius_narrows_by_updates_and_a_given_one_stays():
    for target_kl, expected in ((None, 0.015 / (1 + 2 / 200)), (0.02, 0.02)):
        model = make(target_kl=target_kl)
        for _ in range(3):
            model.learn(64)
        assert log(model, "target_kl") == expected


def test_max_ratio_caps_the_pull_of_a_sample():
    def gradient(max_ratio):
        model = collect(make(AdaptiveKLPPO, normalize_advantage=False, textbook=True))
        model.rollout_buffer.advantages[:] = model.rollout_buffer.actions[..., 0] == 0
        with model._update() as update:
            bias = model.policy.action_net.bias
            bias[0] += np.log(4)  # From a third to two thirds: a ratio of 2.
            into = {bias: th.zeros(3)}
            PenalizedLoss(update.region, 0, max_ratio, None).add_gradient(update.region.chunks[0], 1, into)
        return into[bias]

    th.testing.assert_close(gradient(1.5), gradient(np.inf) * 0.75, rtol=0.02, atol=0)


@pytest.mark.parametrize(
    "kwargs, beta",
    [
        ({}, 0.7),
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


def test_rare_states_of_a_discrete_space_are_magnified_at_most_tenfold():
    with collect(make(TRPO, "box", spaces.Discrete(500)))._update() as update:
        scale = update.coordinates.changes[0].scale
    assert scale.min() == pytest.approx(0.1) and scale.median() == pytest.approx(0.1)
