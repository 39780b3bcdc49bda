"""Awkward inputs that PPO takes in its stride, or should: our three classes beside it, at their defaults.

    python -m benchmarks.robustness                                # the table, from the kept runs
    python -m benchmarks.robustness --out runs/robustness.jsonl    # run whatever that file lacks

A score is the mean return of episodes played after training. MiniGrid needs the package ``minigrid``.
"""

import argparse
import json
import pathlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_trust import NPG, TRPO, AdaptiveKLPPO

KEPT = pathlib.Path(__file__).parent / "results" / "robustness.jsonl"
ALGORITHMS = {"TRPO": TRPO, "NPG": NPG, "AdaptiveKLPPO": AdaptiveKLPPO, "PPO": PPO}


class Altered(gym.Wrapper):
    """``observe(x, t, rng)`` and ``pay(r, t)`` change what is seen at step t of the whole run."""

    def __init__(self, observe=lambda x, t, rng: x, pay=lambda r, t: r, env="CartPole-v1", start=0):
        super().__init__(gym.make(env))
        self.observe, self.pay, self.time = observe, pay, start
        shape = np.shape(observe(self.observation_space.sample(), 0, self.np_random))
        self.observation_space = spaces.Box(-np.inf, np.inf, shape)

    def reset(self, **kwargs):
        x, info = super().reset(**kwargs)
        return np.float32(self.observe(x, self.time, self.np_random)), info

    def step(self, action):
        x, reward, *rest = super().step(action)
        self.time += 1
        return np.float32(self.observe(x, self.time, self.np_random)), self.pay(reward, self.time), *rest


def idle(size):
    """With a fifth input of noise, whose size is a function of the step."""
    return partial(Altered, lambda x, t, rng: [*x, size(t) * rng.normal()])


class Aim(gym.Env):
    """One step: match x, in ±1, with an action that counts in ``unit``s and stops counting at ``clip``."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, bound, unit=1.0, clip=np.inf):
        self.action_space, self.unit, self.clip = spaces.Box(-bound, bound, (1,)), unit, clip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        return self.x, -float((np.clip(action / self.unit, -self.clip, self.clip) - self.x)[0] ** 2), True, False, {}


class Battery(gym.Env):
    """Charge when power is cheap and sell when it is dear, for two days. Actions are in kilowatts / ``unit``."""

    def __init__(self, unit=1.0, day=None):
        self.action_space, self.unit, self.day = spaces.Box(-unit, unit, (1,)), unit, day
        self.observation_space = spaces.Box(-np.inf, np.inf, (4 if day is None else 5,))

    def observe(self):
        angle = 2 * np.pi * self.hour / 24
        self.price = 50 + 30 * np.sin(angle) + 5 * self.np_random.normal()
        counter = [] if self.day is None else [self.day + self.hour // 24]
        return np.float32([self.charge / 4, self.price / 50 - 1, np.sin(angle), np.cos(angle), *counter])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge, self.day = 0, 0.0, None if self.day is None else self.day + 2
        return self.observe(), {}

    def step(self, action):
        bought = float(np.clip(action[0] / self.unit, -self.charge, 4 - self.charge))
        reward = -bought * self.price - 2 * abs(bought)
        self.hour, self.charge = self.hour + 1, self.charge + bought
        return self.observe(), reward, self.hour == 48, False, {}


def nominal_pendulum():
    env = gym.Wrapper(gym.make("Pendulum-v1"))
    env.action_space = spaces.Box(-1000, 1000, (1,))
    return env


def minigrid():
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("minigrid:MiniGrid-Empty-8x8-v0"))


class SmallCnn(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 128)
        convolutions = [layer for a, b in ((3, 16), (16, 32), (32, 64)) for layer in (nn.Conv2d(a, b, 2), nn.ReLU())]
        self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.ReLU())

    def forward(self, images):
        return self.layers(images)


class Case(NamedTuple):
    env: Callable
    steps: int = 25_000
    use: Callable | None = None
    """The environment that is scored, if it is not the one of training."""
    kwargs: dict = {}  # noqa: RUF012
    episodes: int = 10
    deterministic: bool = False
    n_envs: int = 1
    normalize: bool = False
    earlier: Callable | None = None
    """The environment of an earlier call to ``learn``, of 30,000 steps."""


GSDE = {"use_sde": True, "sde_sample_freq": 4}
CNN = {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_class": SmallCnn}}
CASES = {
    "Clean CartPole": Case(Altered),
    "Two inputs read 999 once": Case(partial(Altered, lambda x, t, _: [*x[:2], 999, 999] if t == 500 else x)),
    "Every 200th reading is 10⁶": Case(partial(Altered, lambda x, t, _: x + 1e6 * (t % 200 == 199))),
    "One reward of −10⁶": Case(partial(Altered, pay=lambda r, t: -1e6 if t == 500 else r)),
    "Rewards ×1,000 for 3,000 steps": Case(partial(Altered, pay=lambda r, t: r * (1000 if t < 3000 else 1))),
    "Inputs ×1,000 for 3,000 steps": Case(partial(Altered, lambda x, t, _: x * (1000 if t < 3000 else 1))),
    "Inputs ×100 from step 5,000": Case(partial(Altered, lambda x, t, _: x * (1 if t < 5000 else 100)), 40_000),
    "Inputs +50 from step 5,000": Case(partial(Altered, lambda x, t, _: x + (0 if t < 5000 else 50)), 40_000),
    "Inputs ×100 + 300": Case(partial(Altered, lambda x, t, _: 100 * x + 300)),
    "Inputs in units from 10⁻³ to 10³": Case(partial(Altered, lambda x, t, _: x * [1e3, 1, 1e-3, 1e-3])),
    "An idle input is 10⁻⁹, then 10⁻³ in use": Case(idle(lambda t: 1e-9), use=idle(lambda t: 1e-3)),
    "An idle input grows from 10⁻⁶ to 1 at step 20,000": Case(idle(lambda t: 1e-6 if t < 20_000 else 1), 26_000),
    "An idle input grows from 0.02 to 1 at step 20,000": Case(idle(lambda t: 0.02 if t < 20_000 else 1), 26_000),
    "Battery": Case(Battery, 50_000, deterministic=True),
    "Battery, with a day counter that is doubled in use": Case(
        partial(Battery, day=0), 50_000, partial(Battery, day=4200), deterministic=True
    ),
    "Battery, in units of 10⁻⁶": Case(partial(Battery, 1e6), 50_000, deterministic=True),
    "MiniGrid-Empty-8x8, with a CNN": Case(minigrid, 20_000, kwargs=CNN, episodes=1, deterministic=True),
    "Aim, with nominal bounds of ±1,000": Case(partial(Aim, 1000, clip=2), 16_000, episodes=500),
    "Aim, the same with no clipping": Case(partial(Aim, 1000), 16_000, episodes=500),
    "Aim, where the best action is 700·x": Case(partial(Aim, 1000, unit=700), 16_000, episodes=500),
    "Pendulum, with nominal bounds of ±1,000": Case(nominal_pendulum, 40_000, deterministic=True),
    "MountainCarContinuous, with gSDE and VecNormalize": Case(
        partial(gym.make, "MountainCarContinuous-v0"), 50_000, kwargs=GSDE, n_envs=2, normalize=True, episodes=5
    ),
    "No reward for 20,000 steps": Case(partial(Altered, pay=lambda r, t: r * (t > 20_000)), 40_000),
    "A new learn() with the inputs reversed": Case(partial(Altered, lambda x, t, _: -x), earlier=Altered),
}


def score(case, cls, seed):
    env = make_vec_env(case.earlier or case.env, case.n_envs, seed)
    kwargs = {"policy": "MlpPolicy", "seed": seed, "device": "cpu"} | case.kwargs
    model = cls(env=VecNormalize(env) if case.normalize else env, **kwargs)
    if case.earlier:
        model.learn(30_000).set_env(make_vec_env(case.env, case.n_envs, seed))
    model.learn(case.steps)
    env = make_vec_env(case.use, seed=seed) if case.use else model.env
    return float(evaluate_policy(model, env, case.episodes, deterministic=case.deterministic)[0])


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def table(runs):
    """The mean over seeds."""
    means = pd.DataFrame(runs).groupby(["case", "algo"])["score"].mean()
    cells = {key: f"{mean:,.0f}" if abs(mean) >= 100 else f"{mean:.3g}" for key, mean in means.items()}
    rows = [[case, *(cells.get((case, algo), "") for algo in ALGORITHMS)] for case in CASES]
    return "\n".join(f"| {' | '.join(row)} |" for row in [["", *ALGORITHMS], ["---"] * 5, *rows] if any(row[1:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=pathlib.Path)
    parser.add_argument("--algos", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--cases", nargs="+", default=[""], help="parts of their names")
    args = parser.parse_args()
    th.set_num_threads(1)
    wanted = [name for name in CASES if args.out and any(part in name for part in args.cases)]
    for seed, name, algo in ((s, n, a) for s in args.seeds for n in wanted for a in args.algos):
        run = {"case": name, "algo": algo, "seed": seed}
        if not any(run.items() <= done.items() for done in read(args.out)):
            run["score"] = round(score(CASES[name], ALGORITHMS[algo], seed), 3)
            with args.out.open("a", encoding="utf-8") as file:
                print(json.dumps(run, ensure_ascii=False), file=file)
    print(table(read(args.out or KEPT)))
