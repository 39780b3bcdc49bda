"""What makes a CNN quick: the layout, the lean Jv, and the passes that are not repeated."""

import collections

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from tests.step.test_maths import EXACT, check_products
from tests.support import Each, Reference, collect, log, make, measured_update, shake, state_kls

BOARD = spaces.Box(0, 1, (2, 6, 6))
SEEN = collections.Counter()


class Cnn(BaseFeaturesExtractor):
    def __init__(self, space, flatten="reshape", frozen=(), **second):
        super().__init__(space, 8)
        self.first, self.second = nn.Conv2d(2, 2, 2, stride=2), nn.Conv2d(2, 2, **{"kernel_size": 2} | second)
        self.flatten = flatten
        for name in frozen:
            self.get_parameter(name).requires_grad_(False)

    def forward(self, images):
        SEEN[id(self)] += len(images)
        hidden = self.second(self.first(images).tanh()).tanh()
        return getattr(hidden, self.flatten)(len(images), -1)[:, :8]


def cnn(cls=TRPO, head="discrete", extractor=(), **kwargs):
    policy_kwargs = {"features_extractor_class": Cnn, "features_extractor_kwargs": dict(extractor)}
    return make(cls, head, BOARD, policy="CnnPolicy", policy_kwargs=policy_kwargs, **kwargs)


@pytest.mark.parametrize(
    "extractor",
    [
        {},
        {"flatten": "view"},
        {"bias": False, "groups": 2, "padding": 1, "dilation": 2},
        {"kernel_size": 3, "padding": "same"},
        {"padding": 1, "padding_mode": "circular"},
    ],
    ids=str,
)
def test_products_match_a_dense_hessian(extractor):
    model = shake(cnn(extractor=extractor, **EXACT))
    check_products(model)
    assert model._findings["twice differentiable"]
    assert model._findings["channels last"] == ("flatten" not in extractor) or model.device.type != "cpu"


@pytest.mark.parametrize("frozen", [["first.weight"], ["first.weight", "first.bias", "second.bias"], ["second.weight"]])
def test_frozen_parts_leave_the_products_exact(frozen):
    model = shake(cnn(NPG, extractor={"frozen": frozen}, target_kl=1e-4, **EXACT))
    assert float(measured_update(model).mean()) == pytest.approx(1e-4, rel=0.05)
    assert model._findings["twice differentiable"]


@pytest.mark.parametrize(
    ("cls", "kwargs", "actor"),
    [(NPG, {"sub_sampling_factor": 8}, 4.125), (AdaptiveKLPPO, {"n_epochs": 1}, 3)],
)
def test_the_passes_for_each_sample(cls, kwargs, actor):
    """The actor acts, gives its gradient and is measured; NPG also tries a step. The critic values, and learns."""
    model = cnn(cls, n_steps=512, standardize=False, **kwargs).learn(1024)
    if model.device.type != "cpu":
        pytest.skip("On the general path, the policy is run again for the snapshot.")
    SEEN.clear()
    collect(model).train()
    passes = [SEEN[id(x)] / 512 for x in (model.policy.pi_features_extractor, model.policy.vf_features_extractor)]
    assert passes == pytest.approx([actor, 1 + getattr(model, "n_critic_updates", 1)], abs=0.15)


def redraw(callback):
    callback.model.rollout_buffer.observations[3] = 5.0


def nudge(callback):
    callback.model.policy.action_net.bias.data[0] += 3e-6


def retrain(callback):
    if callback.model.num_timesteps == 60:
        shake(callback.model)


@pytest.mark.parametrize("callback", [None, Each(rollout_end=redraw), Each(rollout_end=nudge), Each(step=retrain)])
@pytest.mark.parametrize("head", ["discrete", "sde"])
def test_the_logged_kl_is_true_whatever_happened_since_acting(cls, head, callback):
    model = shake(cnn(cls, head, sub_sampling_factor=4) if cls is not AdaptiveKLPPO else cnn(cls, head))
    before = Reference(collect(model, callback))
    assert model._collected.acted is None or (
        model._collected.acted.outputs(model.rollout_buffer.observations.reshape(-1, 2, 6, 6)) is None
    ) == (callback is not None)
    model.train()
    after = Reference(model)
    for reference in (before, after):
        reference.policy.vf_features_extractor.double()
    with th.no_grad():
        assert log(model, "kl_divergence_loss") == pytest.approx(float(state_kls(before(), after()).mean()), rel=1e-3)


def test_the_buffer_holds_the_policys_own_log_probabilities():
    model = collect(shake(cnn(head="box", n_envs=2, n_steps=32)))
    samples = next(model.rollout_buffer.get())
    values, log_probs, _ = model.policy.evaluate_actions(samples.observations, samples.actions)
    th.testing.assert_close((values.flatten(), log_probs), (samples.old_values, samples.old_log_prob))


def test_a_trial_step_finds_the_radius():
    model = shake(cnn(NPG, sub_sampling_factor=8, n_steps=256, target_kl=0.01)).learn(256)
    kls = [float(measured_update(model).mean()) for _ in range(5)]
    assert np.median(kls) == pytest.approx(0.0093, rel=0.05)
