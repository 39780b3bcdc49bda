"""One measured training run."""

import pathlib
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_trust.compare import hyperparameters, store
from sb3_trust.compare.evaluation import Evaluation
from sb3_trust.compare.fingerprint import file_digest
from sb3_trust.compare.recorder import Metrics, Recorder, TrainLog, short
from sb3_trust.compare.records import BINS, FORMAT, Record


class Failure(NamedTuple):
    env: str
    algo: str
    seed: int
    reason: str
    log: pathlib.Path


class Run(NamedTuple):
    header: Record
    """Labels, settings, versions and fingerprints: what is stored beside the measurements."""
    factory: Any
    algorithm: Any
    kwargs: dict[str, Any]
    metrics: Metrics
    sources: dict[str, str]
    """The source files that the fingerprints were taken from, with their digests."""
    seed: int

    @property
    def key(self) -> tuple[str, str, int]:
        return self.header["env"], self.header["algo"], self.seed

    def build(self, seeded: bool = True) -> tuple[Any, Recorder]:
        settings, seed = self.header["settings"], self.seed if seeded else None
        recorder = Recorder(make_vec_env(self.factory, settings["n_envs"], seed=seed), self.metrics, settings["steps"])
        kwargs: dict[str, Any] = {"policy": _policy_for(recorder.observation_space), "device": "cpu"}
        # SB3 adds to the dicts that it is given, and these serve other runs too.
        kwargs |= {name: value.copy() if isinstance(value, dict) else value for name, value in self.kwargs.items()}
        env = _normalized(recorder) if settings["normalize"] else recorder
        return self.algorithm(kwargs.pop("policy"), env, seed=seed, **kwargs), recorder

    def execute(self, path: pathlib.Path, save_model: bool) -> None:
        """Train, and store the record at ``path``."""
        th.set_num_threads(1)
        set_random_seed(self.seed)  # For environments that draw random numbers as they are made.
        if edited := [file for file, digest in self.sources.items() if file_digest(file) != digest]:
            raise RuntimeError(f"{edited[0]} was edited after the comparison started. Run the command again.")
        settings, (model, recorder) = self.header["settings"], self.build()
        arguments, evaluation = hyperparameters.resolved(model), Evaluation(model)
        measurements = self._train(model, recorder, evaluation, path.stem)
        final = {name: value for name, value in hyperparameters.resolved(model).items() if value != arguments.get(name)}
        if save_model:
            model_file, normalizer_file = store.model_files(path)
            model_file.parent.mkdir(exist_ok=True)
            model.save(model_file)
            if settings["normalize"]:
                model.get_vec_normalize_env().save(normalizer_file)
        recorder.close()
        episodes = settings["eval_episodes"]
        record = {"format": FORMAT, **self.header, "seed": self.seed, "arguments": arguments, "final_arguments": final}
        record["evaluations"] = evaluation.play(self.factory, self.metrics, episodes, self.seed) if episodes else {}
        store.write(path, [record | measurements])

    def _train(self, model: Any, recorder: Recorder, evaluation: Evaluation, name: str) -> Record:
        settings, normalizer = self.header["settings"], model.get_vec_normalize_env()
        log = TrainLog(recorder, lag=model.n_steps * model.n_envs if isinstance(model, OnPolicyAlgorithm) else 0)
        steps, points = settings["steps"], settings["eval_points"] if settings["eval_episodes"] else 0

        def at_mark() -> None:
            if log not in model.logger.output_formats:  # The logger exists only once learn() has begun.
                model.logger.output_formats.append(log)
            if normalizer is not None:  # A model may choose its discount as it learns.
                normalizer.gamma = model.gamma
            while len(evaluation) < points - 1 and len(recorder.elapsed) >= (len(evaluation) + 1) * BINS // points:
                evaluation.snapshot((len(evaluation) + 1) * BINS // points * steps // BINS)

        recorder.start(at_mark)
        model.learn(steps, **({"tb_log_name": name} if self.kwargs.get("tensorboard_log") else {}))
        seconds = recorder.seconds()
        model.logger.dump(model.num_timesteps + log.lag)  # The last update's numbers.
        if len(recorder.elapsed) < BINS:
            raise RuntimeError(f"Training stopped after {recorder.steps} of {steps} steps.")
        if not np.isfinite(recorder.sums["return"]).all():
            raise RuntimeError("An episode's return was not finite.")
        if points:
            evaluation.snapshot(steps)
        sums = {metric: [short(total) for total in totals] for metric, totals in sorted(recorder.sums.items())}
        return {
            "steps_taken": recorder.steps,
            "seconds": round(seconds, 4),
            "episodes": recorder.episodes,
            "return_sums": sums.pop("return"),
            "info_sums": sums,
            "elapsed": [round(value, 3) for value in recorder.elapsed],
            "logs": log.series(),
        }


def _policy_for(space: spaces.Space) -> str:
    return (
        "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy" if is_image_space(space) else "MlpPolicy"
    )


def _normalized(env: VecEnv) -> VecNormalize:
    """Images are left alone: the policy scales them itself, and would no longer know them for images."""
    space = env.observation_space
    parts = space.items() if isinstance(space, spaces.Dict) else [("", space)]
    boxes = [key for key, part in parts if isinstance(part, spaces.Box) and not is_image_space(part)]
    return VecNormalize(env, norm_obs=bool(boxes), norm_obs_keys=boxes if isinstance(space, spaces.Dict) else None)
