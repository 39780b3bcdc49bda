"""A task where nine actions in ten are illegal, with and without masks. Needs the contrib extra."""

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_trust import TRPO


class Market(gym.Env):
    """Each round, 5 of 50 goods are on offer. Buying one pays its hidden worth, from 0 to 1; any other pays nothing.

    Over 20 rounds, legal choices at random earn 10 on average, and the best ones 16.8.
    """

    observation_space, action_space = gym.spaces.MultiBinary(50), gym.spaces.Discrete(50)
    worth = np.random.default_rng(0).permutation(np.linspace(0, 1, 50))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return self.deal(), {}

    def deal(self):
        self.offers = (self.np_random.permutation(50) < 5).astype(np.int8)
        return self.offers

    def action_masks(self):
        return self.offers.astype(bool)

    def step(self, action):
        reward = float(self.offers[action] * self.worth[action])
        self.round += 1
        return self.deal(), reward, self.round == 20, False, {}


if __name__ == "__main__":
    for policy in ("MlpPolicy", "MaskableMlpPolicy"):
        masked = policy != "MlpPolicy"
        model = TRPO(policy, Market(), seed=0).learn(50_000, use_masking=masked)
        score, _ = evaluate_policy(model, Monitor(Market()), 100, use_masking=masked)
        print(f"{policy}: {score:.1f} of a possible 16.8")
