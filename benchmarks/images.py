"""Small games seen as images, the small CNN that reads them, and the PPO that people run on pixels."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

N_ENVS = 8
ATARI_PPO = {
    "n_steps": 128,
    "batch_size": 256,
    "n_epochs": 4,
    "learning_rate": 2.5e-4,
    "clip_range": 0.1,
    "ent_coef": 0.01,
}
"""RL Zoo's settings for Atari, without the decay of the learning rate and of the clipping over ten million steps."""


class SmallCnn(BaseFeaturesExtractor):
    """The network of the MinAtar paper (Young and Tian, 2019)."""

    def __init__(self, space):
        super().__init__(space, 128)
        channels, height, width = space.shape
        convolution, linear = nn.Conv2d(channels, 16, 3), nn.Linear(16 * (height - 2) * (width - 2), 128)
        self.layers = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), linear, nn.ReLU())

    def forward(self, observations):
        return self.layers(observations)


def channels_first(env, high):
    height, width, channels = env.observation_space.shape
    space = spaces.Box(0, high, (channels, height, width), np.float32)
    return gym.wrappers.TransformObservation(env, lambda x: x.transpose(2, 0, 1).astype(np.float32), space)


def make_minatar(game):
    from minatar.gym import BaseEnv

    return channels_first(BaseEnv(game, use_minimal_action_set=True), 1)


def make_door_key():
    from minigrid.wrappers import ImgObsWrapper

    return channels_first(ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0")), 10)


SMALL_CNN = {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_class": SmallCnn}}
GAMES = {f"MinAtar-{game}": partial(make_minatar, game.lower()) for game in ("Breakout", "Asterix", "Freeway")}
GAMES["MiniGrid-DoorKey-5x5"] = make_door_key
