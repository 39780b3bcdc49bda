"""Environments with any action space, and a float64 reference that shares no code with the package."""

import copy

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch import distributions as td

from sb3_trust import TRPO
from tests.support import VECTOR, Toy, make

SPACES = {
    "dict": spaces.Dict(amount=spaces.Box(0.1, 0.7, (2,), np.float64), product=spaces.Discrete(3, start=1)),
    "nested": spaces.Tuple(
        [
            spaces.Box(-1, 2, ()),
            spaces.Dict(bits=spaces.MultiBinary([2, 1]), grid=spaces.Box(-1, 1, (2, 2))),
            spaces.MultiDiscrete([2, 3], start=[-1, 4]),
        ]
    ),
    "boxes": spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Box(0, 3, (2,))]),
    "choices": spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiBinary(2)),
    "start": spaces.Discrete(3, start=-1),
    "grid": spaces.MultiDiscrete([[2, 3], [3, 2]], np.int32),
}
PLAIN = {"discrete": spaces.Discrete(3), "bits": spaces.MultiBinary(2), "multi": spaces.MultiDiscrete([2, 3])}


def pairs(space, action):
    """Each innermost space, with its part of the action."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        assert type(action) is (dict if isinstance(space, spaces.Dict) else tuple)
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [pair for key in keys for pair in pairs(space[key], action[key])]
    return [(space, action)]


def choices(space, action):
    """The number of options of each discrete choice, and the option taken, counted from 0."""
    found = []
    for part, value in pairs(space, action):
        if not isinstance(part, spaces.Box):
            sizes = 2 if isinstance(part, spaces.MultiBinary) else getattr(part, "nvec", getattr(part, "n", None))
            taken = np.ravel(value - getattr(part, "start", 0)).astype(int)
            found += zip(np.broadcast_to(sizes, part.shape).ravel().tolist(), taken.tolist(), strict=True)
    return found


class Strict(Toy):
    """Objects to an action that is not in the space's own form and types."""

    def step(self, action):
        parts = pairs(self.action_space, action)
        assert self.action_space.contains(action) or isinstance(self.action_space, spaces.MultiBinary)
        if self.action_space not in PLAIN.values():
            assert all(value.dtype == part.dtype and value.shape == part.shape for part, value in parts)
        return super().step(sum(np.sum(value) for _, value in parts))


class StrictMasked(Strict):
    """Also forbids one option of each choice at random."""

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.sizes = [size for size, _ in choices(self.action_space, self.action_space.sample())]
        self.forbidden = self.np_random.integers(self.sizes)
        return result

    def action_masks(self):
        return np.concatenate([np.arange(size) != bad for size, bad in zip(self.sizes, self.forbidden, strict=True)])

    def step(self, action):
        assert all(self.forbidden != [taken for _, taken in choices(self.action_space, action)]), "a masked action"
        self.forbidden = self.np_random.integers(np.add(self.sizes, 1))
        return super().step(action)


def build(cls=TRPO, space="dict", policy="MlpPolicy", observation=VECTOR, n_envs=2, **kwargs):
    toy = StrictMasked if "Maskable" in str(policy) else Strict
    env = make_vec_env(lambda: toy(observation, (SPACES | PLAIN)[space]), n_envs)
    return make(cls, policy=policy, env=env, **{"n_steps": 32} | kwargs)


class Dense:
    """The distributions over the rollout in the buffer, as a function of the actor's weights in double precision."""

    def __init__(self, model):
        self.model, self.buffer = model, copy.deepcopy(model.rollout_buffer)
        self.sizes = [size for size, _ in choices(model.action_space, model.action_space.sample())]
        self.names = [
            name for name, _ in model.policy.named_parameters() if "value" not in name and "critic" not in name
        ]

    def weights(self):
        return th.cat([self.model.policy.get_parameter(name).detach().flatten() for name in self.names]).double().cpu()

    def rows(self, name):
        return th.tensor(getattr(self.buffer, name)).flatten(0, 1).double()

    def __call__(self, flat):
        shapes = [self.model.policy.get_parameter(name).shape for name in self.names]
        pieces = flat.split([shape.numel() for shape in shapes])
        w = {name: piece.view(shape) for name, piece, shape in zip(self.names, pieces, shapes, strict=True)}
        x = self.remembered(w) if "lstm_actor.weight_ih_l0" in w else self.rows("observations")
        x = th.tanh(x @ w["mlp_extractor.policy_net.0.weight"].T + w["mlp_extractor.policy_net.0.bias"])
        last = x @ w["action_net.weight"].T + w["action_net.bias"]
        logits, mean = last[:, : sum(self.sizes)], last[:, sum(self.sizes) :]
        if hasattr(self.buffer, "action_masks"):
            logits = logits - 500 * (1 - self.rows("action_masks"))
        parts = [td.Categorical(logits=part) for part in logits.split(self.sizes, 1)] if self.sizes else []
        return parts + ([td.Normal(mean, w["log_std"].exp())] if "log_std" in w else [])

    def remembered(self, w):
        buffer, outputs = self.buffer, []
        hidden, cell = (th.tensor(states[0, 0]).double() for states in (buffer.hidden_states_pi, buffer.cell_states_pi))
        weights = [w[f"lstm_actor.{name}_l0"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        for x, start in zip(th.tensor(buffer.observations).double(), th.tensor(buffer.episode_starts), strict=True):
            hidden, cell = th.lstm_cell(x, (hidden * (1 - start[:, None]), cell * (1 - start[:, None])), *weights)
            outputs.append(hidden)
        return th.cat(outputs)

    def log_probs(self, parts):
        actions, count = self.rows("actions"), len(self.sizes)
        total = sum(part.log_prob(actions[:, index].long()) for index, part in enumerate(parts[:count]))
        return total + sum(part.log_prob(actions[:, count:]).sum(1) for part in parts[count:])
