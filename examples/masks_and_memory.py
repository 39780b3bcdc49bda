"""A task that needs action masks and memory together. Needs the contrib extra."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_trust import TRPO, evaluate_policy


class Doors(gym.Env):
    """A sign at the start says even or odd. In each of four rooms, one even and one odd door of twenty are open.

    A locked door ends the episode. In the last room, the door that the sign named pays 1. Nothing but the mask shows
    which doors are open, and nothing but memory holds the sign.
    """

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(20)
    rooms = 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.sign = 0, self.np_random.integers(2)
        return self.enter(), {}

    def enter(self):
        self.room += 1
        self.open = np.zeros(20, bool)
        self.open[2 * self.np_random.integers(10, size=2) + [0, 1]] = True
        return np.array([(2 * self.sign - 1) * (self.room == 1), self.room == self.rooms], np.float32)

    def action_masks(self):
        return self.open

    def step(self, action):
        locked, last = not self.open[action], self.room == self.rooms
        reward = float(last and not locked and action % 2 == self.sign)
        return self.enter(), reward, locked or last, False, {}


if __name__ == "__main__":
    for policy in ("MlpLstmPolicy", "MaskableMlpPolicy", "MaskableMlpLstmPolicy"):
        kwargs = {"lstm_hidden_size": 32} if "Lstm" in policy else {}
        model = TRPO(policy, Doors(), policy_kwargs=kwargs, seed=0).learn(20_000, use_masking="Maskable" in policy)
        score, _ = evaluate_policy(model, Monitor(Doors()), 200)
        print(f"{policy}: leaves by the right door {score:.0%} of the time")
