"""Small environments, and measurements that share no code with the package."""

import copy
import os
from unittest import mock

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import torch_layers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_trust import NPG, TRPO, AdaptiveKLPPO

DEVICE = os.environ.get("SB3_TRUST_TEST_DEVICE", "cpu")
ALGORITHMS = [NPG, TRPO, AdaptiveKLPPO]
VECTOR = spaces.Box(-2, 3, (3,))
ACTIONS = {
    "box": spaces.Box(-1, 2, (2,)),
    "discrete": spaces.Discrete(3),
    "multi_discrete": spaces.MultiDiscrete([2, 3, 3]),
    "multi_binary": spaces.MultiBinary(3),
}
OBSERVATIONS = {
    "vector": VECTOR,
    "matrix": spaces.Box(-1, 1, (2, 2), np.float64),
    "discrete": spaces.Discrete(4),
    "multi_discrete": spaces.MultiDiscrete([2, 3]),
    "multi_binary": spaces.MultiBinary(3),
    "dict": spaces.Dict({"z": VECTOR, "a": spaces.Discrete(3)}),
}
HEADS = {name: (space, {}, {}) for name, space in ACTIONS.items()} | {
    "sde": (ACTIONS["box"], {"use_sde": True, "sde_sample_freq": 4}, {}),
    "sde_squashed": (ACTIONS["box"], {"use_sde": True, "sde_sample_freq": 1}, {"squash_output": True}),
    "sde_expln": (ACTIONS["box"], {"use_sde": True}, {"use_expln": True, "full_std": False, "log_std_init": 0.3}),
}
"""Action space, algorithm arguments and policy arguments."""


class Toy(gym.Env):
    """Random observations, a reward for large actions, and episodes that end both ways."""

    def __init__(self, observation_space=VECTOR, action_space=ACTIONS["discrete"], horizon=9):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), copy.deepcopy(action_space)
        self.horizon, self.total = horizon, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        self.total += 1
        reward = float(np.sum(action) + self.np_random.normal())
        ended = self.horizon < 50 and self.np_random.random() < 0.08
        return self.observation_space.sample(), reward, ended, self.time >= self.horizon, {}


class MaskedToy(Toy):
    """Forbids one option of each choice at random, and objects if it is taken."""

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.draw()
        return result

    def draw(self):
        space = self.action_space
        self.sizes = [2] * space.n if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        self.sizes = [space.n] if self.sizes is None else self.sizes
        self.forbidden = [self.np_random.integers(size + 1) for size in self.sizes]

    def action_masks(self):
        return np.concatenate([np.arange(size) != bad for size, bad in zip(self.sizes, self.forbidden, strict=True)])

    def step(self, action):
        assert not np.any(np.atleast_1d(action) == self.forbidden), "a masked action was taken"
        self.draw()
        return super().step(action)


def extractor(make_layers, width=4):
    """An extractor class: flatten, then ``make_layers(inputs, width)``."""

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, width)
            self.layers = nn.Sequential(nn.Flatten(), *make_layers(spaces.flatdim(space), width))

        def forward(self, observations):
            return self.layers(observations)

    return Extractor


def make(cls=TRPO, head="discrete", observation=VECTOR, *, policy=None, n_envs=1, env=None, policy_kwargs=(), **kwargs):
    action_space, head_kwargs, head_policy_kwargs = HEADS[head]
    policy = policy or ("MultiInputPolicy" if isinstance(observation, spaces.Dict) else "MlpPolicy")
    toy = MaskedToy if "Maskable" in str(policy) else Toy
    env = env or make_vec_env(lambda: toy(observation, action_space), n_envs)
    small = {"net_arch": [5]} | ({"lstm_hidden_size": 3} if "Lstm" in str(policy) else {})
    kwargs = {"n_steps": 64, "seed": 0, "device": DEVICE} | head_kwargs | kwargs
    return cls(policy, env, policy_kwargs=small | head_policy_kwargs | dict(policy_kwargs), **kwargs)


def shake(model, scale=0.3):
    """Move the weights off their near-uniform start, so that errors in any layer show."""
    generator = th.Generator().manual_seed(1)
    for parameter in model.policy.parameters():
        parameter.data += scale * th.randn(parameter.shape, generator=generator).to(parameter.device)
    return model


def collect(model, callback=None):
    _, callback = model._setup_learn(10**6, callback, reset_num_timesteps=False)
    assert model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    return model


def log(model, name):
    assert f"train/{name}" in model.logger.name_to_value
    return model.logger.name_to_value[f"train/{name}"]


def weights(model):
    return {name: value.to("cpu", copy=True) for name, value in model.policy.state_dict().items()}


def same(first, second):
    """Whether two nests of tensors are exactly equal."""
    try:
        th.testing.assert_close(first, second, rtol=0, atol=0)
    except AssertionError:
        return False
    return True


class Each(BaseCallback):
    def __init__(self, step=None, rollout_end=None):
        super().__init__()
        self.at_step, self.at_end = step, rollout_end

    def _on_step(self):
        return self.at_step is None or self.at_step(self) is not False

    def _on_rollout_end(self):
        if self.at_end:
            self.at_end(self)


def _size(space):
    return int(spaces.flatdim(space))


class Reference(nn.Module):
    """A float64 copy of the model's policy, run in eval mode on the whole of the current rollout."""

    def __init__(self, model):
        super().__init__()
        sde = {"use_sde": True} if model.use_sde else {}
        # With a MultiDiscrete observation, SB3 alone would give an LSTM a size that torch refuses.
        with th.random.fork_rng(), mock.patch.object(torch_layers, "get_flattened_obs_dim", _size):
            self.policy = model.policy_class(
                model.observation_space, model.action_space, lambda _: 0.0, **sde, **model.policy_kwargs
            )
        self.policy.load_state_dict(model.policy.state_dict())
        self.policy.double().eval()
        self.policy.action_dist.learn_features = True
        self.buffer = model.rollout_buffer
        self.policy.pi_features_extractor.register_forward_pre_hook(
            lambda _, args: self.each(th.Tensor.double, args[0])
        )

    @staticmethod
    def each(function, value):
        return {key: function(item) for key, item in value.items()} if isinstance(value, dict) else function(value)

    def rows(self, array):
        """One environment after another."""
        return self.each(lambda x: th.tensor(x).transpose(0, 1).flatten(0, 1), array)

    def forward(self):
        """The list of independent torch distributions."""
        buffer, observations = self.buffer, self.rows(self.buffer.observations)
        masks = [self.rows(buffer.action_masks)] if hasattr(buffer, "action_masks") else []
        if hasattr(buffer, "hidden_states_pi"):
            states = th.tensor(buffer.hidden_states_pi[0]).double(), th.tensor(buffer.cell_states_pi[0]).double()
            starts = self.rows(buffer.episode_starts).double()
            result = self.policy.get_distribution(observations, states, starts, *masks)[0]
        else:
            result = self.policy.get_distribution(observations, *masks)
        parts = getattr(result, "distributions", None) or result.distribution
        return parts if isinstance(parts, list) else [parts]

    def log_probs(self, parts):
        actions = self.rows(self.buffer.actions).double()
        if self.policy.squash_output:
            actions = actions.atanh()
        if isinstance(parts[0], th.distributions.Categorical):
            return sum(part.log_prob(column.long()) for part, column in zip(parts, actions.T, strict=True))
        return parts[0].log_prob(actions).sum(1)

    def as_function(self, names):
        """The flat values of these parameters, and the distributions as a function of them."""
        tensors = [self.policy.get_parameter(name) for name in names]

        def distributions(flat):
            pieces = flat.split([tensor.numel() for tensor in tensors])
            values = {f"policy.{n}": p.view(t.shape) for n, p, t in zip(names, pieces, tensors, strict=True)}
            return th.func.functional_call(self, values, ())

        return th.cat([tensor.detach().flatten() for tensor in tensors]), distributions


def state_kls(old, new):
    total = 0
    for p, q in zip(old, new, strict=True):
        if isinstance(p, th.distributions.Categorical):
            kl = p.logits.exp() * (p.logits - q.logits)
        else:
            kl = th.distributions.kl_divergence(p, q)
        total = total + kl.reshape(len(kl), -1).sum(1)
    return total


def measured_update(model):
    """Collect and train once; returns the KL of each state, measured from outside."""
    before = Reference(collect(model))
    model.train()
    with th.no_grad():
        return state_kls(before(), Reference(model)())
