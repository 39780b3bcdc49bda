"""The tasks of the learning benchmarks: those that the defaults are tuned on, and those that are only reported.

    python -m benchmarks.tasks   # measure each task's random return again

Observations are flattened where needed, with no other wrappers. Each optional package is imported by its own factory.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
from gymnasium.wrappers import FlattenObservation

from examples.inventory import Inventory


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    steps: int
    random_return: float
    """The mean return of actions drawn uniformly."""


def make_gymnasium(name):
    return gym.make(name)


def make_dm_control(domain, task):
    os.environ.setdefault("MUJOCO_GL", "disable")
    from dm_control import suite
    from shimmy import DmControlCompatibilityV0

    return FlattenObservation(DmControlCompatibilityV0(suite.load(domain, task)))


def make_minatar(game):
    from minatar.gym import BaseEnv

    return FlattenObservation(BaseEnv(game, use_minimal_action_set=True))


def make_minigrid(name):
    """The agent's 7×7×3 view. The mission's text, which never changes in these tasks, is left out."""
    from minigrid.wrappers import ImgObsWrapper

    return FlattenObservation(ImgObsWrapper(gym.make(name)))


def registered(name, steps, random_return):
    return {name: Task(partial(make_gymnasium, name), steps, random_return)}


TUNING = {
    **registered("CartPole-v1", 100_000, 22.3),
    **registered("Acrobot-v1", 100_000, -500.0),
    **registered("MountainCar-v0", 100_000, -200.0),
    **registered("MountainCarContinuous-v0", 50_000, -33.3),
    **registered("Pendulum-v1", 100_000, -1190.0),
    **registered("Taxi-v4", 100_000, -766.0),
    **registered("LunarLander-v3", 100_000, -190.0),
    **registered("InvertedDoublePendulum-v5", 100_000, 48.0),
    **registered("Reacher-v5", 100_000, -42.7),
    **registered("Swimmer-v5", 100_000, -2.63),
    **registered("HalfCheetah-v5", 300_000, -253.0),
    **registered("Hopper-v5", 300_000, 19.0),
    **registered("Walker2d-v5", 300_000, 2.0),
    **registered("Humanoid-v5", 100_000, 113.0),
    "cartpole-swingup": Task(partial(make_dm_control, "cartpole", "swingup"), 100_000, 23.9),
    "reacher-easy": Task(partial(make_dm_control, "reacher", "easy"), 100_000, 71.6),
    "MinAtar-Breakout": Task(partial(make_minatar, "breakout"), 100_000, 0.413),
    "MiniGrid-DoorKey-5x5": Task(partial(make_minigrid, "MiniGrid-DoorKey-5x5-v0"), 50_000, 0.0221),
    "Inventory": Task(Inventory, 100_000, -1010000.0),
}
REPORT_ONLY = {
    **registered("Ant-v5", 300_000, -47.3),
    **registered("BipedalWalker-v3", 100_000, -102.0),
    "walker-walk": Task(partial(make_dm_control, "walker", "walk"), 100_000, 33.4),
    "cheetah-run": Task(partial(make_dm_control, "cheetah", "run"), 100_000, 3.68),
    "MinAtar-Asterix": Task(partial(make_minatar, "asterix"), 100_000, 0.456),
    "MiniGrid-Unlock": Task(partial(make_minigrid, "MiniGrid-Unlock-v0"), 100_000, 0.0437),
}
TASKS = TUNING | REPORT_ONLY


def measure_random_return(task, steps=10_000):
    """The mean over as many whole episodes as it takes to pass `steps`."""
    env, total, episodes = task.make(), 0.0, 0
    env.reset(seed=0)
    env.action_space.seed(0)
    while steps > 0:
        done = False
        while not done:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, steps, done = total + float(reward), steps - 1, terminated or truncated
        env.reset()
        episodes += 1
    return total / episodes


if __name__ == "__main__":
    for name, task in TASKS.items():
        print(f"{name}: {measure_random_return(task):.4g}")
