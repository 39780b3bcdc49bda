"""A task that needs memory: an MLP can only guess, and an LSTM solves it. Needs the contrib extra."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_trust import TRPO


class Corridor(gym.Env):
    """A sign at the start says left or right. Seven steps later, turning that way pays 1."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)
    length = 7

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = 0, self.np_random.integers(2)
        return np.array([2 * self.goal - 1, 0], np.float32), {}

    def step(self, action):
        ended = self.position == self.length
        self.position += 1
        observation = np.array([0, self.position == self.length], np.float32)
        return observation, float(ended and action == self.goal), ended, False, {}


if __name__ == "__main__":
    for policy in ("MlpPolicy", "MlpLstmPolicy"):
        model = TRPO(policy, Corridor(), seed=0).learn(20_000)
        score, _ = evaluate_policy(model, Monitor(Corridor()), 200)
        print(f"{policy}: turns the right way {score:.0%} of the time")
