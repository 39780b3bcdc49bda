"""Environments whose figures can be worked out by hand. Workers import this module, so it stays light."""

import os

import gymnasium as gym
import numpy as np


class Counting(gym.Env):
    """Episode k lasts 10 steps, returns k, costs 5 and succeeds if k is even. Seed 1 can crash the interpreter."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, crash=False):
        self.steps, self.crash = 0, crash

    def reset(self, *, seed=None, options=None):
        if self.crash and seed == 1:
            os._exit(9)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps % 10 == 0
        info = {"cost": 0.5, "height": (self.steps - 1) % 10, "is_success": self.steps % 20 in (0, 3), "note": "text"}
        return np.zeros(1, np.float32), ended * self.steps / 10, ended, False, info


class Forbidding(gym.Env):
    """Only one of five actions is legal at each step, and any other is an error. An episode returns 5."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return np.arange(5) == self.time

    def step(self, action):
        if action != self.time:
            raise RuntimeError("an illegal action was played")
        self.time += 1
        return np.zeros(1, np.float32), 1.0, self.time == 5, False, {}
