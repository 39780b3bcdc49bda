"""One measured training run."""

import importlib
import time
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from sb3_trust.compat.kinds import MASKED, kind_of

FORMAT = 1
BINS = 100
"""A run is stored as this many equal spans of steps."""


class Recorder(VecEnvWrapper):
    """Bins the episodes by the step at which they end. A callback would slow the algorithms down unequally."""

    def __init__(self, venv: VecEnv, budget: int) -> None:
        super().__init__(venv)
        self.budget, self.steps, self.start = budget, 0, time.perf_counter()
        self.episodes, self.totals = [0] * BINS, [0.0] * BINS
        self.seconds: list[float] = []

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        result = self.venv.step_wait()
        self.steps += self.num_envs
        for info in result[3]:
            if "episode" in info and self.steps - self.num_envs < self.budget:
                index = min((self.steps * BINS - 1) // self.budget, BINS - 1)
                self.episodes[index] += 1
                self.totals[index] += float(info["episode"]["r"])
        while len(self.seconds) < BINS and self.steps * BINS >= (len(self.seconds) + 1) * self.budget:
            self.seconds.append(time.perf_counter() - self.start)
        return result


class Run(NamedTuple):
    header: dict[str, Any]
    """Labels, settings and versions: what is stored beside the measurements."""
    factory: Any
    algorithm: Any
    kwargs: dict[str, Any]
    seed: int
    steps: int
    n_envs: int
    normalize: bool
    eval_episodes: int

    def build(self, seeded: bool = True) -> tuple[Any, Recorder]:
        seed = self.seed if seeded else None
        recorder = Recorder(make_vec_env(self.factory, self.n_envs, seed=seed), self.steps)
        space = recorder.observation_space
        policy = (
            "MultiInputPolicy"
            if isinstance(space, spaces.Dict)
            else "CnnPolicy"
            if is_image_space(space)
            else "MlpPolicy"
        )
        kwargs = {"policy": policy, "device": "cpu", **self.kwargs}
        env: VecEnv = recorder
        if self.normalize:
            parts = space.items() if isinstance(space, spaces.Dict) else [("", space)]
            boxes = [key for key, part in parts if isinstance(part, spaces.Box)]
            keys = boxes if isinstance(space, spaces.Dict) else None
            env = VecNormalize(env, norm_obs=bool(boxes), norm_obs_keys=keys, gamma=kwargs.get("gamma") or 0.99)
        return self.algorithm(kwargs.pop("policy"), env, seed=seed, **kwargs), recorder

    def measure(self) -> dict[str, Any]:
        model, recorder = self.build()
        recorder.start = time.perf_counter()
        model.learn(self.steps)
        seconds = time.perf_counter() - recorder.start
        if len(recorder.seconds) < BINS:
            raise RuntimeError(f"Training stopped after {recorder.steps} of {self.steps} steps.")
        if not np.isfinite(recorder.totals).all():
            raise RuntimeError("An episode's return was not finite.")
        return {
            "format": FORMAT,
            **self.header,
            "seed": self.seed,
            "steps_taken": recorder.steps,
            "seconds": round(seconds, 4),
            "episodes": list(recorder.episodes),
            "return_sums": [float(f"{total:.7g}") for total in recorder.totals],
            "elapsed": [round(value, 3) for value in recorder.seconds],
            "eval_return": self._evaluate(model) if self.eval_episodes else None,
        }

    def _evaluate(self, model: Any) -> float:
        if self.normalize:
            model.get_vec_normalize_env().training = False
        evaluate: Any = evaluate_policy
        if kind_of(type(model.policy)) is MASKED:
            evaluate = importlib.import_module("sb3_contrib.common.maskable.evaluation").evaluate_policy
        return float(np.mean(evaluate(model, model.env, self.eval_episodes, return_episode_rewards=True)[0]))
