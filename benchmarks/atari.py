"""One Atari game through SB3's wrappers, for a fixed time on one thread. It needs ale-py and OpenCV.

python -m benchmarks.atari trpo --minutes 10
"""

import argparse
import time

import ale_py
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.images import ATARI_PPO, N_ENVS
from sb3_trust import TRPO, AdaptiveKLPPO

ALGORITHMS = {"trpo": (TRPO, {}), "kl_ppo": (AdaptiveKLPPO, {}), "ppo": (PPO, ATARI_PPO)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algo", choices=ALGORITHMS)
    parser.add_argument("--game", default="Breakout")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=301)
    args = parser.parse_args()
    th.set_num_threads(1)
    gym.register_envs(ale_py)
    env = VecFrameStack(make_atari_env(f"{args.game}NoFrameskip-v4", N_ENVS, args.seed), 4)
    cls, kwargs = ALGORITHMS[args.algo]
    model, start = cls("CnnPolicy", env, seed=args.seed, device="cpu", **kwargs), time.perf_counter()
    while time.perf_counter() - start < 60 * args.minutes:
        model.learn(10_240, reset_num_timesteps=False)
        score = np.mean([episode["r"] for episode in model.ep_info_buffer])
        print(f"{time.perf_counter() - start:.0f} s, {model.num_timesteps} steps: {score:.2f}", flush=True)
