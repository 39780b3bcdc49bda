"""Our default critic is wider than SB3's, and weights still pass between the two."""

import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust import TRPO
from tests.support import DEVICE, Toy, collect, log, make, measured_update, same, weights


def default(cls=TRPO, env=None, policy="MlpPolicy", **kwargs):
    return cls(policy, env or Toy(), n_steps=64, device=DEVICE, **kwargs)


@pytest.mark.parametrize(
    ("kwargs", "width"),
    [
        ({}, 128),
        ({"policy_kwargs": {"activation_fn": th.nn.ReLU}}, 128),
        ({"policy_kwargs": {"net_arch": [64, 64]}}, 64),
        ({"textbook": True}, 64),
        ({"n_critic_rollouts": 0}, 64),
        ({"policy": "MlpLstmPolicy"}, 64),
        ({"env": make_vec_env(Toy, 64)}, 64),
        ({"env": Toy(spaces.Box(0, 255, (1, 36, 36), np.uint8)), "policy": "CnnPolicy", "n_critic_rollouts": 8}, 512),
    ],
)
def test_only_a_default_critic_on_a_replay_is_wide(kwargs, width):
    assert default(**kwargs).policy.value_net.in_features == width


@pytest.mark.parametrize("by_state_dict", [False, True])
@pytest.mark.parametrize("narrows", [False, True])
def test_a_model_in_training_takes_the_other_width_and_saves_it(narrows, by_state_dict, tmp_path):
    source, model = (default(PPO), default()) if narrows else (default(), default(textbook=True))
    source.learn(64), model.learn(64)
    if by_state_dict:
        model.policy.load_state_dict(source.policy.state_dict())
    else:
        model.set_parameters(source.get_parameters())
    assert same(weights(model), weights(source))
    buffer = collect(model).rollout_buffer
    values = source.policy.predict_values(th.tensor(buffer.observations[:, 0], device=DEVICE))
    assert buffer.values == pytest.approx(values.detach().cpu().numpy(), abs=1e-4)
    assert 0 < measured_update(model).mean() <= log(model, "target_kl")

    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    assert same(weights(PPO.load(tmp_path / "model")), weights(model))
    assert same(model.policy_class.load(tmp_path / "policy", DEVICE).state_dict(), model.policy.state_dict())


def test_a_cost_critic_outlasts_a_change_of_width(tmp_path):
    class Costly(Toy):
        def step(self, action):
            return *super().step(action)[:4], {"cost": float(action)}

    model = default(env=Costly(), cost_limit=5).learn(64)
    model.set_parameters(default(PPO).get_parameters())
    model.save(tmp_path / "model")
    loaded = TRPO.load(tmp_path / "model", Costly(), DEVICE)
    assert same(loaded._cost_critic("cost").state_dict(), model._cost_critic("cost").state_dict())


@pytest.mark.parametrize("source", [make(), default(PPO, Toy(spaces.Box(-1, 1, (7,))))], ids=["layers", "inputs"])
def test_other_weights_are_refused_and_the_critic_is_kept(source):
    model = default()
    before = weights(model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.policy.load_state_dict(source.policy.state_dict())
    assert same(weights(model)["value_net.weight"], before["value_net.weight"])


def test_load_takes_the_policy_kwargs_that_the_model_was_given(tmp_path):
    given = {"activation_fn": th.nn.ReLU}
    model = default(policy_kwargs=given)
    model.save(tmp_path / "model")
    assert same(weights(TRPO.load(tmp_path / "model", policy_kwargs=given)), weights(model))
    assert given == {"activation_fn": th.nn.ReLU}


def test_a_pickled_policy_needs_only_sb3():
    policy = default().policy
    data = pickle.dumps(policy)
    assert b"sb3_trust" not in data
    assert not pickle.loads(data).load_state_dict(policy.state_dict()).missing_keys
