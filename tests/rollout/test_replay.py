"""The critic's replay, against plain loops over what the environment did."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust import NPG
from sb3_trust.rollout import replay
from sb3_trust.rollout.sums import discounted_sums
from tests.support import OBSERVATIONS, Each, Reference, collect, log, make, measured_update, shake


@given(st.integers(1, 70), st.integers(0, 99))
def test_discounted_sums_are_those_of_a_loop(steps, seed):
    terms, factors = np.random.default_rng(seed).random((2, steps, 2))
    expected = terms.copy()
    for step in reversed(range(steps - 1)):
        expected[step] += factors[step] * expected[step + 1]
    np.testing.assert_allclose(discounted_sums(terms, factors), expected)


@pytest.mark.parametrize("observation", OBSERVATIONS)
@pytest.mark.parametrize("flattened", [False, True])
def test_an_unchanged_critic_gives_sb3s_advantages(cls, observation, flattened):
    """With truncations, terminations and several environments, while the replay fills and then slides."""
    settings = {"n_envs": 2, "learning_rate": 0, "n_critic_rollouts": 3, "gamma": 0.9, "gae_lambda": 0.8}
    model = shake(make(cls, "box", OBSERVATIONS[observation], **settings))
    for _ in range(4):
        buffer = collect(model).rollout_buffer
        if flattened:
            next(buffer.get())
        expected = buffer.advantages.copy(), buffer.returns.copy()
        model.train()
        th.testing.assert_close((buffer.advantages, buffer.returns), expected, atol=1e-4, rtol=1e-4)
    assert model._replay.first == 128


def test_the_advantages_come_from_the_fitted_critic(cls):
    model = collect(make(cls, n_critic_rollouts=2, gamma=0.9, gae_lambda=0.0).learn(64))
    buffer, before = model.rollout_buffer, model.rollout_buffer.advantages.copy()
    model.train()
    values = (
        model.policy.predict_values(th.tensor(buffer.observations[:, 0], device=model.device)).detach().cpu().numpy()
    )
    inside = buffer.episode_starts[1:] == 0
    expected = (buffer.rewards[:-1] + 0.9 * values[1:] - values[:-1])[inside]
    assert np.ptp(buffer.advantages[:-1][inside] - expected) < 1e-4
    assert np.ptp(before[:-1][inside] - expected) > 1e-2


def test_old_samples_teach_the_critic_the_present_policys_values():
    """One-step episodes pay the action. Seven of eight rollouts come from a policy that mostly chose otherwise."""
    model = make(NPG, env=Pays(), n_steps=256, n_critic_rollouts=8, n_critic_updates=8, target_kl=1e-9)
    model.policy.action_net.bias.data[0] = 2
    model.learn(7 * 256)
    model.policy.action_net.bias.data[0] = -2
    model.learn(3 * 256, reset_num_timesteps=False)
    assert model.policy.predict_values(th.zeros(1, 1, device=model.device)).item() == pytest.approx(0.88, abs=0.12)


class Pays(gym.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}


def test_edited_advantages_are_used_as_they_are(cls):
    def edit(callback):
        callback.model.rollout_buffer.advantages[5] = 3

    model = make(cls, n_critic_rollouts=4).learn(128, Each(rollout_end=edit))
    assert model.rollout_buffer.advantages[5] == 3


def test_a_reset_or_the_bound_on_memory_shortens_the_replay(monkeypatch):
    model = make(n_critic_rollouts=8).learn(256)
    assert (model._replay.first, model.learn(64)._replay.first) == (192, 0)
    monkeypatch.setattr(replay, "MAX_BYTES", 3000)
    kept = model.learn(512)._replay
    assert 0 < kept.first < 128 and kept.observations.nbytes <= 3000


@pytest.mark.parametrize("policy", ["MlpPolicy", "MaskableMlpPolicy"])
def test_the_kl_is_that_of_the_newest_rollout_when_the_actor_reuses_samples(cls, policy, fast_path):
    model = make(cls, policy=policy, n_envs=2, n_critic_rollouts=4, n_actor_rollouts=3, fast_path=fast_path)
    for _ in range(4):
        assert float(measured_update(model).mean()) == pytest.approx(log(model, "kl_divergence_loss"), rel=2e-3)


def test_reused_samples_count_by_their_importance_and_age():
    """One-step episodes with a frozen critic of 0, so that each advantage is the reward."""
    settings = {"n_critic_rollouts": 2, "n_actor_rollouts": 2, "textbook": True, "normalize_advantage": False}
    model, rollouts = make(NPG, env=Pays(), n_critic_updates=0, **settings), []
    for _ in range(2):
        old = Reference(collect(model))()[0].probs[0].detach()
        rollouts.append((th.tensor(model.rollout_buffer.actions.ravel()).long(), old))
        model.train()
    new = Reference(model)()[0].probs[0].detach()
    weights = th.cat(
        [0.84**age * (old / drawn)[actions] for age, (actions, drawn) in zip((1, 0), rollouts, strict=True)]
    )
    actions = th.cat([actions for actions, _ in rollouts])
    expected = weights @ ((new / old)[actions] * actions) / weights.sum()
    assert log(model, "policy_objective") == pytest.approx(float(expected), rel=1e-4)
