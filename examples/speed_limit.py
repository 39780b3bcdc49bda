"""Run as fast as a speed limit allows. Needs gymnasium[mujoco]."""

import gymnasium as gym
import numpy as np

from sb3_trust import TRPO

LIMITS = {"Ant-v5": 2.6222, "HalfCheetah-v5": 3.2096, "Hopper-v5": 0.7402}
"""In metres a second, as in Safety-Gymnasium's velocity tasks."""


class SpeedLimit(gym.Wrapper):
    """Each step over the limit costs 1. The speed is that in the plane, for a body that can leave the x axis."""

    def __init__(self, name="HalfCheetah-v5"):
        super().__init__(gym.make(name))
        self.limit = LIMITS[name]

    def step(self, action):
        *result, info = super().step(action)
        speed = np.hypot(info["x_velocity"], info["y_velocity"]) if "y_velocity" in info else info["x_velocity"]
        return *result, info | {"cost": float(speed > self.limit)}


if __name__ == "__main__":
    model = TRPO("MlpPolicy", SpeedLimit(), cost_limit=25, seed=0).learn(300_000, progress_bar=True)
    log, returns = model.logger.name_to_value, [episode["r"] for episode in model.ep_info_buffer][-10:]
    print(f"Return {np.mean(returns):.0f}, at a cost of {log['train/cost_episode_mean']:.1f} of the 25 allowed")
