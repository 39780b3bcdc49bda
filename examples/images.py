"""Learn to catch a falling ball from pixels."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_trust import TRPO


class Catch(gym.Env):
    """A ball falls down a 6×6 grid, drawn at 36×36 pixels. Moving the paddle under it pays 1; chance gets 1 in 6."""

    observation_space, action_space = gym.spaces.Box(0, 255, (1, 36, 36), np.uint8), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(6, size=2)
        return self.draw(), {}

    def draw(self):
        grid = np.zeros((1, 6, 6), np.uint8)
        grid[0, self.row, self.ball] = grid[0, 5, self.paddle] = 255
        return grid.repeat(6, 1).repeat(6, 2)

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + int(action) - 1, 0), 5)
        ended = self.row == 5
        return self.draw(), float(ended and self.ball == self.paddle), ended, False, {}


if __name__ == "__main__":
    model = TRPO("CnnPolicy", Catch(), seed=0).learn(30_000, progress_bar=True)
    print(f"Catches {evaluate_policy(model, Monitor(Catch()), 200)[0]:.0%} of the balls")
