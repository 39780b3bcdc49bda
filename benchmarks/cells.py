"""The cells of the speed matrix. Every algorithm runs at its defaults, but for what a cell sets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from torch import nn

from benchmarks.images import ATARI_PPO, N_ENVS
from examples.action_masks import Market
from examples.images import Catch
from examples.masks_and_memory import Doors
from examples.memory import Corridor

VECTOR = spaces.Box(-1, 1, (8,))


class Replay(gym.Env):
    """Shows 97 random observations in a loop: any spaces, at almost no cost."""

    def __init__(self, observation_space=VECTOR, action_space=VECTOR):
        self.observation_space, self.action_space, self.time = observation_space, action_space, 0
        observation_space.seed(0)
        self.observations = [observation_space.sample() for _ in range(97)]

    def reset(self, *, seed=None, options=None):
        return self.observations[0], {}

    def step(self, action):
        self.time += 1
        return self.observations[self.time % 97], float(np.ravel(action)[0]), False, self.time % 200 == 0, {}


class Order(Replay):
    """Takes "which product, and how much". Its policy's last layer is as wide as that for ``VECTOR``."""

    def __init__(self):
        super().__init__(action_space=spaces.Dict(amount=spaces.Box(-1, 1, (4,)), product=spaces.Discrete(4)))

    def step(self, action):
        return super().step(action["amount"])


def order_as_box():
    """The usual workaround: the product is the largest of four more entries."""
    return gym.wrappers.TransformAction(Order(), lambda x: {"amount": x[:4], "product": x[4:].argmax()}, VECTOR)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 64)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 64), nn.LayerNorm(64), nn.GELU())

    def forward(self, observations):
        return self.layers(observations)


class Strain(gym.Wrapper):
    """HalfCheetah with a cost that its first policy is well over, so that every step is a constrained one."""

    def __init__(self):
        super().__init__(gym.make("HalfCheetah-v5"))

    def step(self, action):
        *result, info = super().step(action)
        info["cost"] = float(abs(action[0]) > 0.3)
        return *result, info


class OwnCallback(BaseCallback):
    def _on_step(self):
        self.logger.record_mean("custom/value", self.locals["values"].mean().item())
        return True


class Cell(NamedTuple):
    env: Any = "Pendulum-v1"
    n_envs: int = 1
    steps: int = 16_384
    policy: str = "MlpPolicy"
    kwargs: dict = {}  # noqa: RUF012
    vec_env: Any = None
    normalize: bool = False
    callback: Callable = lambda make_env: None
    threads: int | None = None
    peers: tuple = ("contrib_trpo", "ppo")
    native: bool = False
    """Whether the environment comes in its own vector form, from ``gym.make_vec``."""
    for_peers: dict = {}  # noqa: RUF012
    """Fields that differ for the peers, which need a workaround or have settings of their own."""

    def make_env(self):
        if self.native:
            return gym.make_vec(self.env, self.n_envs)
        env = make_vec_env(self.env, self.n_envs, seed=0, vec_env_cls=self.vec_env)
        return VecNormalize(env) if self.normalize else env


ON_PIXELS = {"n_envs": N_ENVS, "policy": "CnnPolicy", "peers": ("ppo",), "for_peers": {"kwargs": ATARI_PPO}}
MIXED = spaces.Dict({"position": VECTOR, "mode": spaces.Discrete(5)})
CELLS = {
    "cartpole": Cell("CartPole-v1", steps=40_960),
    "halfcheetah": Cell("HalfCheetah-v5", steps=40_960),
    "cost_limit": Cell(Strain, steps=40_960, kwargs={"cost_limit": 100}, peers=()),
    "pendulum": Cell(),
    "one_thread": Cell(threads=1),
    "8_envs": Cell(n_envs=8),
    "64_envs": Cell(n_envs=64, steps=65_536, kwargs={"n_steps": 128}),
    "subproc": Cell(n_envs=4, vec_env=SubprocVecEnv),
    "vec_normalize": Cell(normalize=True),
    "multi_discrete": Cell(lambda: Replay(action_space=spaces.MultiDiscrete([3, 5, 2, 4])), steps=8192),
    "multi_binary": Cell(lambda: Replay(action_space=spaces.MultiBinary(6)), steps=8192),
    "gsde": Cell(kwargs={"use_sde": True, "sde_sample_freq": 4}, steps=8192),
    "discrete_obs": Cell(lambda: Replay(spaces.Discrete(500), spaces.Discrete(6)), steps=8192),
    "dict_obs": Cell(lambda: Replay(MIXED), policy="MultiInputPolicy", steps=8192),
    "relu_256": Cell(
        "HalfCheetah-v5", kwargs={"policy_kwargs": {"net_arch": [256, 256], "activation_fn": nn.ReLU}}, steps=8192
    ),
    "humanoid": Cell("Humanoid-v5", steps=8192),
    "own_callback": Cell(callback=lambda make_env: OwnCallback()),
    "eval_callback": Cell(
        callback=lambda make_env: EvalCallback(make_env(), n_eval_episodes=10, eval_freq=1024, verbose=0), steps=8192
    ),
    "rollout_256": Cell(kwargs={"n_steps": 256}, steps=8192),
    "rollout_2048": Cell(kwargs={"n_steps": 2048}),
    "rollout_65536": Cell(kwargs={"n_steps": 65_536}, steps=65_536),
    "first_update": Cell(kwargs={"n_steps": 2048}, steps=2048),
    "extractor": Cell(kwargs={"policy_kwargs": {"features_extractor_class": Extractor}}, steps=8192),
    "cnn_36": Cell(Catch, steps=16_384, **ON_PIXELS),
    "cnn_84": Cell(
        lambda: Replay(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6)), steps=6144, **ON_PIXELS
    ),
    "masked": Cell(Market, policy="MaskableMlpPolicy", steps=8192, peers=("maskable_ppo",)),
    "recurrent": Cell(Corridor, policy="MlpLstmPolicy", steps=4096, peers=("recurrent_ppo",)),
    "masked_recurrent": Cell(
        Doors,
        policy="MaskableMlpLstmPolicy",
        steps=4096,
        peers=("recurrent_ppo",),
        for_peers={"policy": "MlpLstmPolicy"},
    ),
    "hybrid": Cell(Order, for_peers={"env": order_as_box}),
    "box_of_same_width": Cell(Replay),
    # The peers' rollout is that of their defaults at 64 environments. At 1,024 their defaults would take gigabytes.
    **{
        f"vector_{n_envs}": Cell(
            "CartPole-v1",
            n_envs,
            steps=131_072,
            native=True,
            for_peers={"native": False, "kwargs": {"n_steps": 131_072 // n_envs}},
        )
        for n_envs in (64, 256, 1024)
    },
}
