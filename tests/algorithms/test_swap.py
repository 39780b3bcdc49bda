"""Scripts written for PPO, A2C or sb3-contrib's TRPO, with our class in its place."""

import inspect
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_trust import TRPO, AdaptiveKLPPO
from tests.support import DEVICE, Each, Toy, log, make, same, weights


def defaults(peer):
    parameters = inspect.signature(peer).parameters
    return {name: each.default for name, each in parameters.items() if each.default is not each.empty}


@pytest.mark.parametrize("peer", [PPO, A2C, sb3_contrib.TRPO], ids=["ppo", "a2c", "contrib"])
def test_every_argument_of_a_peer_is_used_or_warned_about_once(cls, peer):
    kwargs = defaults(peer) | {"n_steps": 64}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cls("MlpPolicy", Toy(), **kwargs).learn(64)
    ignored = kwargs.keys() - inspect.signature(cls).parameters.keys()
    assert sorted(str(warning.message).split("`")[1] for warning in caught) == sorted(ignored)
    for warning in caught:
        nearest = str(warning.message).split("nearest setting is ")[1]
        assert any(nearest.startswith(name) for name in inspect.signature(cls).parameters)
        assert warning.filename == __file__
    assert not ignored or (cls, peer) not in [(TRPO, sb3_contrib.TRPO), (AdaptiveKLPPO, PPO)]


def test_a_misspelt_argument_is_a_type_error(cls):
    with pytest.raises(TypeError, match="target_lk"):
        make(cls, target_lk=0.1)


def test_a2cs_rollout_gets_advice(cls):
    with pytest.warns(UserWarning, match="too small.*n_steps=") as caught:
        make(cls, n_steps=5, n_envs=16).learn(160)
    assert [warning.filename.endswith("support.py") for warning in caught] == [True]


def test_help_shows_every_argument(cls):
    assert issubclass(cls, OnPolicyAlgorithm)
    assert "Annotated" not in str(inspect.signature(cls))
    for name in inspect.signature(cls).parameters:
        assert name.startswith("_") or f":param {name}:" in cls.__doc__


def test_a_subclass_with_its_own_constructor_saves_and_loads(cls, tmp_path):
    class Mine(cls):
        def __init__(self, *args, extra=1, **kwargs):
            super().__init__(*args, **kwargs)
            self.extra = extra

    make(Mine, extra=5).learn(64).save(tmp_path / "model")
    assert Mine.load(tmp_path / "model", Toy()).learn(64).extra == 5


def test_the_log_reaches_tensorboard_under_the_class_name(cls, tmp_path):
    make(cls, "box", tensorboard_log=str(tmp_path)).learn(1.5e2, progress_bar=True)
    events = EventAccumulator(str(tmp_path / f"{cls.__name__}_1")).Reload()
    expected = "target_kl kl_divergence_loss max_state_kl effective_sample_size entropy policy_objective value_loss std"
    expected += " kl_coef loss" if cls is AdaptiveKLPPO else " cg_steps cg_residual gain_ratio is_line_search_success"
    assert {f"train/{name}" for name in expected.split()} <= set(events.Tags()["scalars"])


def test_schedules_never_see_negative_progress(cls):
    seen = []
    model = make(cls, target_kl=lambda progress: 0.02 * progress, learning_rate=lambda progress: 1e-3 * progress)
    model.learn(100, Each(rollout_end=lambda _: seen.append(weights(model))))
    assert (log(model, "target_kl"), log(model, "learning_rate")) == (0, 0)
    assert same(weights(model), seen[1])
    assert not same(*seen)


def test_callbacks_can_assign_hyperparameters(cls):
    def assign(callback):
        callback.model.target_kl, callback.model.ent_coef = 0.002, -50

    model = make(cls, "box")
    before = model.policy.log_std.clone()
    model.learn(64, Each(rollout_end=assign))
    assert log(model, "target_kl") == 0.002
    assert (model.policy.log_std < before).all()


def test_wrappers_callbacks_and_resuming(cls, tmp_path):
    def wrapped(**kwargs):
        return VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1", 2, **kwargs)), 2)

    env = wrapped(vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    evaluation = EvalCallback(wrapped(), n_eval_episodes=2, eval_freq=64, best_model_save_path=tmp_path, verbose=0)
    cls("MlpPolicy", env, n_steps=64).learn(
        256, [evaluation, CheckpointCallback(100, tmp_path, save_vecnormalize=True)]
    )
    assert evaluation.best_mean_reward > -np.inf
    resumed = cls.load(tmp_path / "rl_model_200_steps", env).learn(128, reset_num_timesteps=False)
    assert (resumed.num_timesteps, log(resumed, "fast_path")) == (328, 1)
    resumed.set_env(wrapped())
    resumed.set_parameters(tmp_path / "best_model")
    assert same(weights(resumed), weights(cls.load(tmp_path / "best_model")))
    assert resumed.learn(128, reset_num_timesteps=False).num_timesteps == 456
    env.close()


def test_export(cls):
    class Acting(th.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, observations):
            return self.policy.action_net(self.policy.mlp_extractor(self.policy.extract_features(observations))[0])

    model, observations = make(cls, "box").learn(128), th.rand(4, 3, device=DEVICE)
    expected = model.predict(observations.cpu().numpy(), deterministic=True)[0]
    exported = th.export.export(Acting(model.policy), (observations,)).module()
    np.testing.assert_allclose(exported(observations).detach().cpu().clamp(-1, 2), expected, atol=1e-5)


def test_the_core_imports_no_extra():
    code = "import sys, sb3_trust; print({'sb3_contrib', 'rl_zoo3', 'scipy', 'optuna', 'joblib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


class Picture(gym.Env):
    """The reward is the picture's brightness, whatever the action."""

    observation_space, action_space = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bright = self.np_random.integers(2)
        return np.full((36, 36, 1), 40 + 200 * self.bright, np.uint8), {}

    def step(self, action):
        return np.zeros((36, 36, 1), np.uint8), float(self.bright), True, False, {}


@pytest.mark.parametrize("kwargs", [{}, {"share_features_extractor": False}])
def test_the_critic_learns_from_images_without_moving_the_policy(cls, kwargs):
    model = cls("CnnPolicy", Picture(), n_steps=64, batch_size=16, seed=0, policy_kwargs=kwargs)
    before = weights(model)
    model.learn(384, Each(rollout_end=lambda callback: callback.model.rollout_buffer.advantages.fill(0)))
    for name, value in weights(model).items():
        assert th.equal(value, before[name]) != name.startswith(("vf_", "value_") if kwargs else "value_"), name
    assert log(model, "explained_variance") > 0.5


@pytest.mark.parametrize("policy", ["MaskableCnnPolicy", "CnnLstmPolicy"])
def test_contribs_image_policies(cls, policy):
    env = Picture()
    if "Maskable" in policy:
        env.action_masks = lambda: [True, True]
    model = cls(policy, env, n_steps=64, seed=0, policy_kwargs={"features_extractor_kwargs": {"features_dim": 8}})
    assert log(model.learn(64), "kl_divergence_loss") > 0


def test_the_log_holds_only_the_last_updates_keys(cls):
    def silence_the_first(callback):
        if callback.num_timesteps == 64:
            callback.model.rollout_buffer.advantages[:] = 0

    model = make(cls).learn(128, Each(rollout_end=silence_the_first), log_interval=5)
    assert log(model, "kl_divergence_loss") > 0
    assert "train/no_step_reason" not in model.logger.name_to_value
