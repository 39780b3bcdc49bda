"""Microseconds for each step of ``learn()`` on a GPU, beside PPO at its usual settings for each kind of task.

    python -m benchmarks.gpu                 # the cells
    python -m benchmarks.gpu --crossover     # CPU against GPU by size, which `device="auto"` goes by

The environments cost almost nothing. Each model trains for one rollout before it is timed.
"""

import sys
import time

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.images import ATARI_PPO
from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from sb3_trust.defaults import suits_gpu

ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6)
ROBOT = spaces.Box(-1, 1, (48,)), spaces.Box(-1, 1, (12,))
WIDE = {"policy_kwargs": {"net_arch": [512, 256, 128]}}
# Spaces, environments, steps, policy, arguments for all, the peer, and its own arguments.
CELLS = {
    "images, 8 environments": (ATARI, 8, 4096, "CnnPolicy", {}, PPO, ATARI_PPO),
    "images, 64 environments": (ATARI, 64, 16384, "CnnPolicy", {}, PPO, ATARI_PPO | {"batch_size": 2048}),
    "LSTM, 8 environments": (ROBOT, 8, 3072, "MlpLstmPolicy", {}, RecurrentPPO, {}),
    "4,096 environments": (
        ROBOT,
        4096,
        393216,
        "MlpPolicy",
        WIDE,
        PPO,
        {"n_steps": 24, "batch_size": 24576, "n_epochs": 5},
    ),
}


class Noise(VecEnv):
    """Shows three random batches in a loop, and pays the first action."""

    render_mode = None

    def __init__(self, observation_space, action_space, count):
        super().__init__(count, observation_space, action_space)
        pool = np.array([observation_space.sample() for _ in range(64)])
        self.batches, self.time = [pool[np.random.randint(64, size=count)] for _ in range(3)], 0
        self.infos = [{}] * count

    def reset(self):
        return self.batches[0]

    def step_async(self, actions):
        self.rewards = actions.reshape(self.num_envs, -1)[:, 0].astype(np.float32)

    def step_wait(self):
        self.time += 1
        dones = (self.time + np.arange(self.num_envs)) % 200 == 0
        return self.batches[self.time % 3], self.rewards, dones, self.infos

    def get_attr(self, name, indices=None):
        return [getattr(self, name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    set_attr = env_method = close = None


def microseconds(model, steps):
    before, start = model.learn(1).num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    th.cuda.synchronize()
    return (time.perf_counter() - start) / (model.num_timesteps - before) * 1e6


if __name__ == "__main__" and sys.argv[1:] == ["--crossover"]:
    for width, count in [(64, 1), (64, 64), (64, 1024), (256, 1), (256, 16), (256, 256), (1024, 1), (1024, 16)]:
        kwargs = {"policy_kwargs": {"net_arch": [width, width]}}
        models = [TRPO("MlpPolicy", Noise(*ROBOT, count), device=device, **kwargs) for device in ("cpu", "cuda")]
        cpu, gpu = (microseconds(model, 2048) for model in models)
        choice = "GPU" if suits_gpu(models[0].policy, count) else "CPU"
        print(f"width {width}, {count} environments: CPU {cpu:.1f}, GPU {gpu:.1f}; auto takes the {choice}", flush=True)
elif __name__ == "__main__":
    print(th.cuda.get_device_name(), "with torch", th.__version__)
    for name, (both, count, steps, policy, shared, peer, own) in CELLS.items():
        entries = [(cls, {}) for cls in (TRPO, NPG, AdaptiveKLPPO)] + [(peer, own)]
        times = {
            cls.__name__: microseconds(cls(policy, Noise(*both, count), device="cuda", **shared, **kwargs), steps)
            for cls, kwargs in entries
        }
        print(f"{name}: " + ", ".join(f"{label} {value:.1f}" for label, value in times.items()), flush=True)
