"""Deterministic evaluation. Training only copies the weights, and they are played once it is over.

So the evaluation takes none of the run's time, draws none of its random numbers, and touches none of its state.
"""

import copy
from typing import Any

from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_trust.compare.recorder import Episodes, Metrics, short
from sb3_trust.evaluation import evaluate_policy

_SEED_OFFSET = 2**31
"""Training seeds are below this, so evaluation meets other episodes."""


class Evaluation:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._snapshots: list[tuple[int, dict[str, Any], VecNormalize | None]] = []

    def __len__(self) -> int:
        return len(self._snapshots)

    def snapshot(self, steps: int) -> None:
        # A copy of a VecNormalize has its statistics, but not its environment.
        state = self._model.policy.state_dict(), self._model.get_vec_normalize_env()
        self._snapshots.append((steps, *copy.deepcopy(state)))

    def play(self, factory: Any, metrics: Metrics, episodes: int, seed: int) -> dict[str, list[Any]]:
        """The steps of each snapshot, and its mean return and metrics, from the same seed. This alters the model."""
        # A deterministic policy can keep an episode going for ever.
        totals, longest = [], max(self._model.num_timesteps, 10_000)
        for _, weights, normalizer in self._snapshots:
            self._model.policy.load_state_dict(weights)
            set_random_seed(seed + _SEED_OFFSET)
            counter = Episodes(make_vec_env(lambda: TimeLimit(factory(), longest), seed=seed + _SEED_OFFSET), metrics)
            env: VecEnv = counter
            if normalizer is not None:
                normalizer.set_venv(counter)
                normalizer.training, env = False, normalizer
            evaluate_policy(self._model, env, episodes)
            env.close()
            totals.append(counter.totals)
        names = sorted(set().union(*totals))
        means = {name: [short(total[name] / episodes) for total in totals] for name in names}
        return {"steps": [steps for steps, *_ in self._snapshots], **means}
