"""The scales of observations, on streams that are corrupted, shifted and rescaled."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_trust import TRPO
from sb3_trust.distributed.world import World
from sb3_trust.scaling.inputs import Inputs
from tests.support import ALGORITHMS, Toy, collect, extractor, log, make, measured_update, same, shake, weights

UNBOUNDED = spaces.Box(-np.inf, np.inf, (3,))
SEEDS = st.integers(0, 999)


def powers(low, high):
    return st.integers(low, high).map(lambda power: 10.0**power)


def follow(rollouts, matters=False):
    """The centre, spread and gain of one input after these rollouts, for a layer whose weights stay small."""
    inputs, rng = Inputs(), np.random.default_rng(1000)
    for values in rollouts:
        gradients = rng.normal(size=len(values)) + matters * (values - values.mean()) / values.std()
        inputs = inputs.observe(values[:, None], gradients[:, None], 1, World())
        scales, inputs = inputs.scales(1.0), inputs.after_shrinking(*np.zeros((2, 1, 1)))
    return np.concatenate(scales)


@given(SEEDS, st.integers(1, 9), st.integers(1, 9), powers(2, 30))
def test_a_few_outliers_in_every_rollout_move_no_scale(seed, rollouts, count, size):
    rng = np.random.default_rng(seed)
    clean = rng.normal(3, 1, (rollouts, 512))
    spoiled = clean.copy()
    spoiled[:, rng.integers(512, size=count)] = size * rng.choice([-1, 1], count)
    np.testing.assert_allclose(follow(spoiled), follow(clean), rtol=0.06)


@given(SEEDS, st.lists(st.integers(1, 6), max_size=3), powers(2, 12))
def test_a_few_wild_rollouts_move_no_scale(seed, wild, size):
    stream = np.random.default_rng(seed).normal(3, 1, (7, 512))
    stream[wild] *= size
    np.testing.assert_allclose(follow(stream), [3, 1, 1], rtol=0.15)


@given(SEEDS, powers(-3, 6), powers(-3, 6), st.sampled_from([-300, 0, 300]), st.integers(1, 12))
def test_statistics_follow_a_lasting_change(seed, before, after, offset, rollouts):
    noise = np.random.default_rng(seed).normal(size=(rollouts + 8, 512))
    centre, spread, gain = follow([*(before * noise[:rollouts]), *(after * (noise[rollouts:] + offset))], matters=True)
    assert (centre / after, spread / after, gain * after) == pytest.approx((offset, 1, 1), abs=0.15)


@given(SEEDS, powers(-20, 3))
def test_an_input_that_does_not_matter_is_magnified_at_most_tenfold(seed, size):
    assert follow(size * np.random.default_rng(seed).normal(size=(9, 512)))[2] <= 10


def test_a_rare_value_of_a_constant_input_is_no_outlier():
    assert follow([500.0 * (np.arange(512) == 7)])[2] == pytest.approx(1 / 100, rel=0.01)


def seeing(observe, **kwargs):
    """A model whose environment shows ``observe(x, step)``."""
    env = Toy(UNBOUNDED)
    return make(env=gym.wrappers.TransformObservation(env, lambda x: np.float32(observe(x, env.total)), None), **kwargs)


def first_layers(model):
    return [tower[0].weight.detach() for tower in model.policy.mlp_extractor.children()]


def checked_updates(model, count):
    for _ in range(count):
        kl = float(measured_update(model).mean())
        assert kl == pytest.approx(log(model, "kl_divergence_loss"), rel=0.02, abs=1e-7)
        assert kl <= (1 if isinstance(model, TRPO) else 3) * log(model, "target_kl") * 1.001


@settings(max_examples=15)
@given(st.sampled_from(ALGORITHMS), SEEDS, powers(-12, -3), st.sampled_from([0, 5, 1e6]))
def test_an_idle_input_gets_small_weights(cls, seed, size, level):
    model = seeing(lambda x, step: [*x[:2], level + size * x[2]], cls=cls, seed=seed)
    checked_updates(model, 4)
    assert all(weight[:, 2].abs().max() * max(level, 1) < 0.3 for weight in first_layers(model))


@settings(max_examples=10)
@given(st.sampled_from(ALGORITHMS), SEEDS, st.sampled_from([(100, 0), (1e5, 0), (1, 300), (30, -1e3)]))
def test_weights_shrink_within_the_radius_when_an_input_grows_or_moves(cls, seed, change):
    def observe(x, step):
        return [*x[:2], x[2] if step < 128 else change[0] * x[2] + change[1]]

    model = seeing(observe, cls=cls, seed=seed, target_kl=0.1)
    checked_updates(model, 22)
    assert all(weight[:, 2].square().mean().sqrt() * np.hypot(*change) < 3 for weight in first_layers(model))


def test_a_counter_gets_weights_that_suit_twice_its_size(cls):
    model = seeing(lambda x, step: [*x[:2], step], cls=cls).learn(64 * 30)
    assert all(weight[:, 2].square().mean().sqrt() * 64 * 30 < 0.7 for weight in first_layers(model))


def test_trained_weights_stay_on_an_input_that_keeps_its_scale():
    model = seeing(lambda x, step: x, n_critic_updates=0)
    first_layers(model)[1].mul_(1000)
    before = first_layers(model)[1].clone()
    assert th.equal(first_layers(model.learn(256))[1], before)


def test_updates_do_not_depend_on_units(cls):
    """The same rollouts, with observations and rewards in other units, give the same policy."""
    scale, offset = np.float32([1e4, 30, 300]), np.float32([0, 200, -100])
    plain, scaled = (make(cls, "box", UNBOUNDED) for _ in range(2))
    for model in (plain, scaled):
        model.policy.action_net.weight.data.zero_()
    for update in range(3):
        source, buffer = collect(plain).rollout_buffer, collect(scaled).rollout_buffer
        source.observations, source.advantages = 10 * source.observations, 2 * source.advantages
        buffer.observations, buffer.actions = source.observations * scale + offset, source.actions
        buffer.advantages, buffer.returns = 500 * source.advantages, 500 * source.returns
        for model in (plain, scaled):
            th.manual_seed(update)
            model.train()
    inputs = [th.tensor(each.observations[:, 0]).to(plain.device) for each in (source, buffer)]
    means = [model.policy.get_distribution(x).mode() for model, x in zip((plain, scaled), inputs, strict=True)]
    th.testing.assert_close(*means, atol=2e-3, rtol=0)
    assert means[0].std(0).min() > 2e-3
    values = plain.policy.predict_values(inputs[0]), scaled.policy.predict_values(inputs[1]) / 500
    th.testing.assert_close(*values, atol=2e-2, rtol=0)


class SmallCnn(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4 * 3 * 3)
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 2), nn.ReLU(), nn.Flatten())

    def forward(self, images):
        return self.layers(images)


class Faint(Toy):
    """Small integers, which SB3 divides by 255."""

    def __init__(self):
        super().__init__(spaces.Box(0, 255, (3, 4, 4), np.uint8))
        self.observation_space.sample = lambda: self.np_random.integers(6, size=(3, 4, 4), dtype=np.uint8)


WIDE = spaces.Box(200, 400, (3,))
LINEAR = {"features_extractor_class": extractor(lambda inputs, width: [nn.Linear(inputs, width)])}
MIXED = spaces.Dict({"image": spaces.Box(0, 255, (1, 36, 36), np.uint8), "vector": WIDE})
LAYERS = {
    "cnn": ({"env": Faint, "policy_kwargs": {"features_extractor_class": SmallCnn}}, "{}_features_extractor.layers.0"),
    "linear": ({"observation": WIDE, "policy_kwargs": LINEAR}, "{}_features_extractor.layers.1"),
    "beside a cnn": (
        {"observation": MIXED, "policy_kwargs": {"features_extractor_kwargs": {"cnn_output_dim": 2}}},
        "mlp_extractor.{}_net.0",
    ),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_layers_of_extractors_start_with_outputs_of_a_useful_size(cls, kind):
    kwargs, name = LAYERS[kind]
    model = make(cls, **kwargs | ({"env": Faint()} if "env" in kwargs else {}))
    checked_updates(model, 1)
    outputs = []
    for tower in ("policy", "value") if "mlp" in name else ("pi", "vf"):
        layer = model.policy.get_submodule(name.format(tower))
        layer.register_forward_hook(lambda module, args, output: outputs.append(output))
    model.policy(next(model.rollout_buffer.get()).observations)
    size = 0.2 if kind == "cnn" else 1  # Images keep a small contrast.
    assert len(outputs) == 2 and all(0.3 < output.square().mean().sqrt() / size < 3 for output in outputs)


def test_an_lstm_starts_unsaturated():
    policy = make(policy="MlpLstmPolicy", observation=WIDE, policy_kwargs={"lstm_hidden_size": 16}).learn(64).policy
    for lstm in (policy.lstm_actor, policy.lstm_critic):
        assert (lstm.weight_ih_l0.sum(1) * 300 + lstm.bias_ih_l0).abs().max() < 1


def saved_and_loaded(model):
    file = io.BytesIO()
    model.save(file)
    return type(model).load(file, model.env, device=model.device)


def given_its_own_weights(model):
    model.set_parameters(model.get_parameters())
    return model


@pytest.mark.parametrize("handle", [saved_and_loaded, copy.deepcopy, given_its_own_weights])
def test_weights_stay_untrained_through_saving_and_copying(cls, handle):
    def trained(model):
        model.set_random_seed(3)
        return weights(model.learn(128))

    assert same(trained(handle(make(cls, observation=WIDE))), trained(make(cls, observation=WIDE)))


class Subclass(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize("kwargs", [{}, {"policy": Subclass}, {"policy_kwargs": {"ortho_init": False}}])
@pytest.mark.parametrize("trained", [False, True])
def test_only_untrained_weights_are_started_in_standard_coordinates(kwargs, trained):
    kwargs = kwargs | {"policy_kwargs": kwargs.get("policy_kwargs", {}) | {"net_arch": [64]}}
    model = shake(make(observation=WIDE, n_critic_updates=0, **kwargs), 0.03 * trained)
    before = first_layers(model)[1].clone()
    assert th.equal(first_layers(model.learn(64))[1], before) == trained


def test_weights_shrink_while_the_actor_takes_no_step():
    env = Toy(UNBOUNDED)
    grown = gym.wrappers.TransformObservation(env, lambda x: x * (1 if env.total < 128 else 10), None)
    model = make(env=gym.wrappers.TransformReward(grown, lambda reward: reward * (env.total < 128)), target_kl=0.1)
    before = first_layers(model.learn(128))[0].norm()
    assert first_layers(model.learn(64 * 12))[0].norm() < before / 3
    assert log(model, "no_step_reason") == "no reward signal"
