"""What each rank does in ``test_distributed.py``."""

import os
import pathlib
import signal
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from sb3_trust import TRPO, AdaptiveKLPPO
from tests.hybrid.support import SPACES, StrictMasked
from tests.step.test_limits import Costly
from tests.step.test_objectives import entropy
from tests.support import ALGORITHMS, VECTOR, Each, Toy, collect, extractor, log, make, same, weights

RANK = int(os.environ.get("RANK", 0))
NORMALISED = extractor(lambda inputs, width: [th.nn.Linear(inputs, width), th.nn.BatchNorm1d(width)])
POLICIES = {
    "mlp": {},
    "limits": {"env": Costly, "cost_limit": 3, "objective_terms": {"own": entropy}},
    "masked": {"policy": "MaskableMlpPolicy"},
    "recurrent": {"policy": "MlpLstmPolicy", "batch_size": 16},
    "batch_norm": {"policy_kwargs": {"features_extractor_class": NORMALISED}},
    "hybrid_masked_recurrent": {"policy": "MaskableMlpLstmPolicy", "env": lambda: StrictMasked(VECTOR, SPACES["dict"])},
    "vector_env": {"env": lambda: gym.make_vec("CartPole-v1", 2)},
}


def one_step(cls, fast_path, envs):
    """An update on these of two environments' samples."""
    kwargs = {"batch_size": 128, "fast_path": fast_path, "n_critic_rollouts": 0, "target_kl": 0.02} | (
        {} if cls is AdaptiveKLPPO else {"cg_max_steps": 100}
    )
    source = collect(make(cls, "box", n_envs=2, distributed=False)).rollout_buffer
    model = collect(make(cls, "box", n_envs=len([0, 1][envs]), **kwargs))
    for name in ("observations", "actions", "values", "advantages", "returns"):
        setattr(model.rollout_buffer, name, getattr(source, name)[:, envs].copy())
    model.train()
    return weights(model), log(model, "kl_divergence_loss"), log(model, "value_loss")


def outcome(model):
    return {"weights": weights(model), "steps": model.num_timesteps, "observations": model.rollout_buffer.observations}


def script(folder):
    seen = []

    class Noting(VecEnvWrapper):
        def reset(self):
            seen.append(self.venv.reset())
            return seen[-1]

        def step_wait(self):
            result = self.venv.step_wait()
            seen.append(result[0])
            return result

    env = VecNormalize(Noting(make_vec_env(Toy, 2, seed=0)))
    evaluation = EvalCallback(
        VecNormalize(Noting(make_vec_env(Toy))), eval_freq=64, log_path=folder, best_model_save_path=folder
    )
    model = TRPO("MlpPolicy", env, n_steps=64, verbose=1, stats_window_size=1000)
    model.learn(512, [evaluation, CheckpointCallback(100, folder, save_vecnormalize=True)], progress_bar=True)
    result = outcome(model)
    model.save(folder / "final")
    assert same(weights(TRPO.load(folder / "final")), result["weights"])
    result |= {
        "statistics": (env.obs_rms.mean, env.obs_rms.var),
        "seen": np.concatenate([x for x in seen if len(x) == 2]),
    }
    result |= {
        "episodes": len(model.ep_info_buffer),
        "own_episodes": sum(map(len, env.env_method("get_episode_rewards"))),
    }
    resumed = TRPO.load(folder / "rl_model_400_steps", env, verbose=0).learn(1, reset_num_timesteps=False)
    return result | {"resumed": resumed.num_timesteps}


def stop():
    model = make().learn(1000, Each(lambda callback: RANK == 0 or callback.n_calls < 10))
    return model.num_timesteps, model._n_updates, model.learn(1, reset_num_timesteps=False).num_timesteps


def nan():
    model = make().learn(1)
    before = weights(model)
    with pytest.raises(ValueError) as caught:
        model.learn(1, Each(lambda callback: callback.locals["rewards"].fill(np.nan if RANK else 0)))
    unchanged = same(weights(model), before)
    model.learn(1, reset_num_timesteps=False)
    return str(caught.value), unchanged


def play_all(folder):
    results = {"script": script(folder), "stop": stop(), "nan": nan()}
    results["independent"] = outcome(make(seed=RANK, distributed=False).learn(1))
    for cls in ALGORITHMS:
        for fast_path in (True, False):
            results[f"step {cls.__name__} {fast_path}"] = one_step(cls, fast_path, slice(RANK, RANK + 1))
        for name, kwargs in POLICIES.items():
            th.manual_seed(RANK)
            env = {"env": kwargs["env"]()} if "env" in kwargs else {}
            results[f"learn {cls.__name__} {name}"] = outcome(make(cls, seed=None, **kwargs | env).learn(256))
    th.save(results, folder / f"{RANK}.pt")


def die(folder, number):
    def step(callback):
        if RANK and callback.n_calls == 100:
            os.kill(os.getpid(), number)

    make().learn(10_000, [CheckpointCallback(64, folder), Each(step)])


def restart(folder):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        die(folder, signal.SIGKILL)
    TRPO.load(folder / "rl_model_128_steps", Toy()).learn(1, reset_num_timesteps=False).save(folder / "resumed")


if __name__ == "__main__":
    scenario, path = sys.argv[1], pathlib.Path(sys.argv[2])
    scenarios = {"all": play_all, "restart": restart}
    scenarios[scenario](path) if scenario in scenarios else die(path, signal.Signals[scenario])
