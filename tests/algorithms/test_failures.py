"""Bad data, bad arguments and interruptions: a clear error, and nothing lost."""

import copy
import io
import math
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from sb3_trust.compat.switches import unvalidated
from sb3_trust.step.region import TrustRegion
from tests.support import OBSERVATIONS, Each, MaskedToy, Toy, collect, make, same, weights


def state(model):
    optimizer = copy.deepcopy(model.policy.optimizer.state_dict()["state"])
    return weights(model), optimizer, getattr(model, "kl_coef", 0), model._n_updates


class Poisoned(gym.Wrapper):
    """Spoils step 5 of the second rollout."""

    def __init__(self, what, value):
        super().__init__(Toy(horizon=70))
        self.what, self.value = what, value

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.env.total == 64 + (5 if self.what == "observation" else 6):
            reward, observation[1] = (self.value, 0) if self.what == "reward" else (reward, self.value)
        return observation, reward, *rest


@pytest.mark.parametrize("what", ["reward", "observation", "terminal observation"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_non_finite_data_is_named_and_costs_nothing(cls, fast_path, what, value):
    model = make(cls, env=DummyVecEnv([Toy, lambda: Poisoned(what, value)]), fast_path=fast_path).learn(128)
    before = state(model)
    with pytest.raises(ValueError, match=rf"Non-finite {what} \({value}.*at step 5 of the rollout, in environment 1"):
        model.learn(128, reset_num_timesteps=False)
    assert same(state(model), before)
    model.learn(128, reset_num_timesteps=False)
    assert not same(state(model), before)


@pytest.mark.parametrize("what", ["reward", "observation"])
def test_the_source_is_named_through_vec_normalize(what):
    model = make(env=VecNormalize(DummyVecEnv([Toy, lambda: Poisoned(what, math.nan)])))
    with pytest.raises(ValueError, match=f"Non-finite {what}.*environment 1"):
        model.learn(256)


@pytest.mark.parametrize("flattened", [False, True])
def test_a_spoiled_buffer_is_caught_in_train(cls, flattened):
    model = collect(make(cls, observation=OBSERVATIONS["dict"], n_envs=2))
    model.rollout_buffer.advantages[7, 1] = np.nan
    if flattened:
        next(model.rollout_buffer.get())
    with pytest.raises(ValueError, match=r"advantage.*step 7.*environment 1"):
        model.train()


@pytest.mark.parametrize("name", ["action_net.weight", "value_net.bias"])
def test_a_non_finite_gradient_names_the_parameter(cls, name):
    model = make(cls).learn(64)
    before = state(model)
    model.policy.get_parameter(name).register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(ValueError, match=f"Non-finite gradient .* in {name}"):
        model.learn(64)
    assert same(state(model), before)


def test_non_finite_weights_never_act(fast_path):
    model = make(fast_path=fast_path)
    model.policy.action_net.bias.data[0] = math.nan
    with pytest.raises(ValueError, match=r"action_net\.bias is not finite"):
        model.learn(64)


@pytest.mark.parametrize("trained", [False, True])
def test_ctrl_c_at_any_measurement_undoes_the_update(cls, fast_path, trained, monkeypatch):
    model = collect(make(cls, "box", fast_path=fast_path).learn(64 * trained))
    before, measure, interrupted = state(model), TrustRegion.measure, 0
    while True:
        countdown = iter(range(interrupted))

        def interrupt(region, countdown=countdown):
            if next(countdown, None) is None:
                raise KeyboardInterrupt
            return measure(region)

        monkeypatch.setattr(TrustRegion, "measure", interrupt)
        try:
            model.train()
            break
        except KeyboardInterrupt:
            interrupted += 1
        assert same(state(model), before)
        model.save(io.BytesIO())
    assert interrupted
    assert not same(state(model), before)
    assert th.is_grad_enabled()


BAD = [
    *[(TRPO, name, value) for name, value in [("line_search_max_iter", 0), ("line_search_shrinking_factor", 1.5)]],
    *[(TRPO, "target_kl", value) for value in (-0.01, 0, math.nan, math.inf, "0.01", True, lambda _: -1)],
    *[(TRPO, name, -1) for name in ("cg_damping", "cg_max_steps", "n_critic_updates", "sub_sampling_factor", "gamma")],
    *[(NPG, name, value) for name, value in [("step_rule", "best"), ("kl_coef", 0), ("momentum", 1), ("n_steps", 2.5)]],
    *[(AdaptiveKLPPO, name, 0) for name in ("n_epochs", "clip_range", "batch_size", "max_grad_norm", "max_kl_factor")],
    *[(AdaptiveKLPPO, name, value) for name, value in [("learning_rate", -1), ("fast_path", "no"), ("gae_lambda", 2)]],
]


@pytest.mark.parametrize(("cls", "name", "value"), BAD)
def test_bad_arguments_are_named_at_construction_and_in_load(cls, name, value, tmp_path):
    with pytest.raises(ValueError, match=name):
        make(cls, **{name: value})
    make(cls).save(tmp_path / "model")
    with pytest.raises(ValueError, match=name):
        cls.load(tmp_path / "model", **{name: value})


def test_a_bad_value_assigned_by_a_callback_is_named():
    with pytest.raises(ValueError, match="cg_damping"):
        make().learn(64, Each(step=lambda callback: setattr(callback.model, "cg_damping", -1)))


@pytest.mark.parametrize(
    "space",
    [
        {"action_space": spaces.Dict(name=spaces.Text(3))},
        {"action_space": spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 5, (2,), np.int64)])},
        {"observation_space": spaces.MultiDiscrete([[2, 2], [2, 2]])},
        {"action_space": spaces.Box(0, 5, (2,), np.int64)},
        {"observation_space": spaces.Discrete(3, start=-1)},
    ],
)
def test_spaces_that_sb3_gets_wrong_are_refused_with_a_wrapper(space):
    with pytest.raises(ValueError, match=r"gymnasium\.wrappers\.Transform"):
        TRPO("MlpPolicy", Toy(**space))


def test_masks_are_required_and_must_leave_a_choice(fast_path):
    with pytest.raises(ValueError, match="ActionMasker"):
        make(policy="MaskableMlpPolicy", env=Toy()).learn(64)
    env = make_vec_env(MaskedToy, 2)
    model = make(policy="MaskableMlpPolicy", env=env, fast_path=fast_path)
    env.envs[1].unwrapped.action_masks = lambda: [False] * 3
    with pytest.raises(ValueError, match="no legal action at step 0 of the rollout, in environment 1"):
        model.learn(64)
    with pytest.raises(ValueError, match="no legal action"):
        model.predict(np.zeros(3), action_masks=np.zeros(3))
    with pytest.raises(ValueError, match="must have 3 entries"):
        model.predict(np.zeros(3), action_masks=np.ones(4))


def test_a_policy_without_masks_says_which_one_has_them():
    with pytest.warns(UserWarning, match="MaskableMlpLstmPolicy"):
        make(policy="MlpLstmPolicy", env=MaskedToy())._setup_learn(64)
    with pytest.raises(ValueError, match="needs a Maskable policy"):
        make().predict(np.zeros(3), action_masks=np.ones(3))


def test_models_in_two_threads_leave_torchs_checks_on():
    """The first to begin its update ends first, as RL Zoo's parallel trials may."""
    first, second = unvalidated(), unvalidated()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        assert not th.distributions.Distribution._validate_args
        other.submit(second.__exit__, None, None, None).result()
    assert th.distributions.Distribution._validate_args


def test_a_device_without_double_precision_is_refused_at_construction(cls):
    with pytest.raises(ValueError, match="mps"):
        make(cls, device="mps")
