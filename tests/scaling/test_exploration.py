"""The initial noise of a Gaussian policy."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from benchmarks.robustness import Aim, Battery, nominal_pendulum
from sb3_trust import TRPO
from tests.support import Each, Toy, log, shake


def start(model):
    observations = th.zeros(1, *model.observation_space.shape, device=model.device)
    distribution = model.policy.get_distribution(observations).distribution
    return distribution.loc[0].tolist(), distribution.scale[0].tolist()


def test_narrow_bounds_are_trusted_and_wide_ones_start_at_1():
    space = spaces.Box(np.float32([10, -0.01, -1e30, 0]), np.float32([16, 0.01, 1e30, 1000]))
    means, deviations = start(TRPO("MlpPolicy", Toy(action_space=space)))
    assert means == pytest.approx([13, 0, 0, 1])
    assert deviations == pytest.approx(0.9 * 4**-0.35 * np.array([3, 0.01, 1, 1]), rel=1e-5)


ENVS = {
    "nominal": (lambda: Aim(1000, clip=2), 2),
    "nominal and huge": (lambda: Aim(1e9, clip=2), 2),
    "nominal and unclipped": (lambda: Aim(1000), 1),
    "nominal around thousands": (lambda: Aim(1e7, unit=1000, clip=2), 2000),
    "nominal in the dynamics": (nominal_pendulum, 2),
    "real": (lambda: Aim(1000, unit=700), 1000),
    "real in the dynamics": (lambda: Battery(1e6), 1e6),
}


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.parametrize("seed", range(3))
def test_wide_bounds_are_tried(name, seed):
    make_env, useful = ENVS[name]
    model = TRPO("MlpPolicy", make_env(), seed=seed, n_steps=1024).learn(1)
    assert 0.15 < start(model)[1][0] / useful < 2.5
    assert (log(model, "no_step_reason"), log(model, "kl_divergence_loss")) == ("choosing the noise", 0)


@pytest.mark.parametrize("use_sde", [False, True])
def test_the_trial_spans_short_rollouts_and_ends(cls, use_sde):
    model, reasons = cls("MlpPolicy", Aim(1000, unit=700), n_steps=200, seed=0, use_sde=use_sde), []
    for _ in range(4):
        reasons.append(model.learn(1).logger.name_to_value.get("train/no_step_reason"))
    assert [reason == "choosing the noise" for reason in reasons] == [True, True, True, False]
    assert model.policy.log_std.exp().mean() > 300


def test_a_checkpoint_from_the_middle_of_the_trial_tries_again(tmp_path):
    def save(callback):
        if callback.n_calls == 150:
            callback.model.save(tmp_path / "model")

    TRPO("MlpPolicy", Aim(1000, unit=700), seed=0).learn(1, Each(save))
    assert start(TRPO.load(tmp_path / "model", Aim(1000, unit=700)).learn(1))[1][0] == pytest.approx(900)


@pytest.mark.parametrize("change", [shake, lambda model: model.policy.log_std.data.fill_(3)], ids=["trained", "set"])
def test_the_users_noise_and_weights_are_left_alone(change):
    model = TRPO("MlpPolicy", Aim(1000, unit=700), seed=0, n_steps=64)
    change(model)
    before = start(model)[1]
    assert start(model.learn(1))[1] == pytest.approx(before, rel=0.2)
    assert log(model, "kl_divergence_loss") > 0
