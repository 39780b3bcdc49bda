"""Hybrid actions, and masks with memory, as a user meets them."""

import base64
import json
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable import evaluation as contrib
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy

from examples.masks_and_memory import Doors
from sb3_trust import TRPO, EvalCallback, evaluate_policy
from sb3_trust.compare import probe
from tests.hybrid.support import SPACES, Dense, Strict, StrictMasked, build
from tests.support import OBSERVATIONS, VECTOR, collect, log, make, same, shake, state_kls

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.fast_path
def test_predict_gives_the_spaces_own_form_on_both_paths(space):
    model, env = shake(build(space=space), 1.0), Strict(VECTOR, SPACES[space])
    observations = np.stack([env.reset(seed=seed)[0] for seed in range(3)])
    expected = model.policy.predict(observations, deterministic=True)[0]
    for _ in range(2):  # The first call chooses the fast path.
        batch = model.predict(observations, deterministic=True)[0]
    assert model._current_runner()
    for observation, *actions in zip(observations, expected, batch, strict=True):
        actions += [each.predict(observation, deterministic=True)[0] for each in (model, model.policy)]
        for action in actions:
            env.step(action)
            np.testing.assert_allclose(*(spaces.flatten(SPACES[space], x) for x in (action, actions[0])), atol=1e-5)


@pytest.mark.parametrize(
    ("policy", "space", "observation"),
    [
        ("MlpPolicy", "nested", VECTOR),
        ("MaskableMultiInputPolicy", "dict", OBSERVATIONS["dict"]),
        ("MaskableMlpLstmPolicy", "dict", VECTOR),
        ("MaskableCnnLstmPolicy", "discrete", IMAGE),
        ("MaskableMultiInputLstmPolicy", "grid", OBSERVATIONS["dict"]),
    ],
)
def test_saving_and_going_on(policy, space, observation, tmp_path):
    model = build(TRPO, space, policy, observation).learn(64)
    model.save(tmp_path / "model")
    data = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    pickled = b"".join(base64.b64decode(x[":serialized:"]) for x in data.values() if ":serialized:" in str(x))
    assert pickled.count(b"sb3_trust") == pickled.count(b"sb3_trust.policies") == ("Lstm" in policy)
    loaded = TRPO.load(tmp_path / "model", model.get_env())
    loaded.policy.save(tmp_path / "policy")
    twins = loaded.policy, type(model.policy).load(tmp_path / "policy"), pickle.loads(pickle.dumps(loaded.policy))
    sample = observation.sample()
    for twin in twins:
        assert same(twin.state_dict(), model.policy.state_dict())
        np.testing.assert_equal(*(x.predict(sample, deterministic=True) for x in (twin, model.policy)))
    assert log(loaded.learn(64), "kl_divergence_loss") > 0


@pytest.mark.parametrize("policy", ["MaskableMlpPolicy", "MaskableMlpLstmPolicy"])
def test_the_kl_to_a_hybrid_reference(policy, tmp_path):
    teacher = shake(build(policy=policy, fast_path=False).learn(1))
    model = collect(build(policy=policy, reference_policy=teacher))
    dense = Dense(model)
    theirs = dense(Dense(teacher).weights())
    model.train()
    assert log(model, "reference_kl") == pytest.approx(
        float(state_kls(dense(dense.weights()), theirs).mean()), rel=1e-3
    )
    model.save(tmp_path / "model")
    assert log(TRPO.load(tmp_path / "model", model.get_env()).learn(1), "reference_kl") > 0


def test_sb3s_own_evaluation_takes_hybrid_actions(tmp_path):
    env = Monitor(Strict(VECTOR, SPACES["nested"]))
    callback = callbacks.EvalCallback(env, eval_freq=32, best_model_save_path=tmp_path, verbose=0)
    build(space="nested").learn(64, callback)
    best = TRPO.load(tmp_path / "best_model")
    assert len(evaluation.evaluate_policy(best, env, 3, return_episode_rewards=True)[0]) == 3


def test_a_users_policy_class_is_adapted_and_still_called():
    class Counting(ActorCriticPolicy):
        calls = 0

        def forward(self, *args, **kwargs):
            self.calls += 1
            return super().forward(*args, **kwargs)

    model = build(policy=Counting).learn(64)
    assert model.policy_class is Counting
    assert model.policy.calls == 32
    assert log(model, "kl_divergence_loss") > 0


def test_masks_may_take_the_form_of_the_space(fast_path):
    model, observation = collect(build(TRPO, "nested", "MaskableMlpPolicy", fast_path=fast_path)), np.zeros((50, 3))
    nest = (None, {"bits": [0, 1, 1, 0]}, ([0, 1], [1, 0, 0]))
    for masks in (nest, [nest] * 50, np.tile([0, 1, 1, 0, 0, 1, 1, 0, 0], (50, 1))):
        actions = model.predict(observation, action_masks=masks)[0]
        assert {(*action[1]["bits"].ravel(), *action[2]) for action in actions} == {(1, 0, 0, 4)}
    for masks, message in [
        ((None, {"bits": [1, 1, 1]}, None), "part 1.bits needs 4 entries"),
        ((None, {"bits": [1, 1, 0, 0]}, None), r"no legal action .* \(part 1.bits\)"),
        (np.ones(14), "must have 9 entries"),
        (np.ones((2, 9)), "2 action masks for 1 observations"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(observation[0], action_masks=masks)


def test_what_a_hybrid_space_cannot_have():
    class Sampling(RolloutBuffer):
        def get(self, batch_size=None):
            return super().get(batch_size)

    for message, kwargs in {
        "needs Discrete": {"space": "boxes", "policy": "MaskableMlpPolicy"},
        "gSDE": {"use_sde": True},
        "keeps its get": {"policy": "MaskableMlpPolicy", "rollout_buffer_class": Sampling},
    }.items():
        with pytest.raises(ValueError, match=message):
            build(**kwargs)
    with pytest.raises(ValueError, match="is empty"):
        TRPO("MlpPolicy", Strict(VECTOR, spaces.Dict()))


def test_masks_stay_with_their_samples_after_a_callback_calls_get():
    first, second = (collect(build(TRPO, "dict", "MaskableMlpPolicy", textbook=True)) for _ in range(2))
    next(second.rollout_buffer.get())
    for model in (first, second):
        model.train()
    th.testing.assert_close(first.policy.action_net.weight, second.policy.action_net.weight, atol=1e-4, rtol=0)


class Shop(gym.Env):
    """Pays for the product that is asked for, in the amount that is asked for, whatever the amount's unit."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, most):
        self.most, self.action_space = most, spaces.Dict(product=spaces.Discrete(2), amount=spaces.Box(0, most))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.order = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.order, {}

    def step(self, action):
        error = abs(action["amount"][0] / self.most - 0.5 - 0.4 * self.order[1])
        return self.order, float(action["product"] == (self.order[0] > 0)) - 3 * error, True, False, {}


@pytest.mark.parametrize("most", [0.01, 1000])
def test_both_parts_are_learned_in_any_unit(most):
    model = TRPO("MlpPolicy", make_vec_env(lambda: Shop(most), 4), n_steps=64, seed=0).learn(6000)
    assert evaluate_policy(model, Monitor(Shop(most)), 100)[0] > 0.75


def test_evaluation_passes_masks_and_states(tmp_path):
    model = shake(build(TRPO, "nested", "MaskableMlpLstmPolicy"), 1.0)
    env, expected = StrictMasked(VECTOR, SPACES["nested"]), []
    observation, state, total = env.reset(seed=3)[0], None, 0.0
    while len(expected) < 3:
        action, state = model.predict(observation, state, deterministic=True, action_masks=env.action_masks())
        observation, reward, *ends, _ = env.step(action)
        total += reward
        if any(ends):
            expected.append(total)
            observation, state, total = env.reset()[0], None, 0.0

    def seeded():
        return make_vec_env(lambda: StrictMasked(VECTOR, SPACES["nested"]), seed=3)

    assert evaluate_policy(model, seeded(), 3, return_episode_rewards=True)[0] == pytest.approx(expected, abs=1e-4)
    callback = EvalCallback(seeded(), n_eval_episodes=3, eval_freq=32, best_model_save_path=tmp_path, verbose=0)
    collect(model, callback)
    assert callback.last_mean_reward == pytest.approx(np.mean(expected), abs=1e-4)
    assert same(TRPO.load(tmp_path / "best_model").policy.state_dict(), model.policy.state_dict())
    with pytest.warns(UserWarning, match="drops the state"):
        contrib.evaluate_policy(model, seeded(), 1)
    with pytest.raises(ValueError, match="ActionMasker"):
        evaluate_policy(model, Strict(VECTOR, SPACES["nested"]))


def test_a_task_that_needs_masks_and_memory_is_learned():
    env, kwargs = make_vec_env(Doors, 16), {"lstm_hidden_size": 16, "net_arch": []}
    model = make(policy="MaskableMlpLstmPolicy", env=env, n_steps=32, policy_kwargs=kwargs).learn(12_000)
    assert evaluate_policy(model, env, 96)[0] > 0.85


def test_a_masked_hybrid_environment_is_probed_with_legal_actions():
    env = StrictMasked(VECTOR, SPACES["nested"])
    probe._play(env)
    assert env.total == probe.STEPS
