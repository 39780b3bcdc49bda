"""Search spaces for ``--optimize``. A trial's stored parameters alone give its hyperparameters, for ``--trial-id``."""

from typing import Any

import optuna
from rl_zoo3.hyperparams_opt import convert_onpolicy_params


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    hyperparams = convert_onpolicy_params(sampled_params)
    # Sampled as a share of the rollout, so that it is never the larger of the two.
    hyperparams["batch_size"] = hyperparams["n_steps"] // hyperparams.pop("minibatches_per_env")
    return hyperparams


def _sample_shared(trial: optuna.Trial, n_envs: int) -> None:
    fewer = (n_envs - 1).bit_length()
    trial.suggest_int("n_steps_pow", max(9 - fewer, 5), max(13 - fewer, 7))
    trial.suggest_categorical("minibatches_per_env", [1, 2, 4, 8])
    trial.suggest_float("one_minus_gamma", 1e-3, 0.05, log=True)
    trial.suggest_float("one_minus_gae_lambda", 0.01, 0.2, log=True)
    trial.suggest_float("learning_rate", 1e-4, 5e-3, log=True)
    trial.suggest_float("target_kl", 0.003, 0.2, log=True)
    trial.suggest_categorical("net_arch", ["small", "medium"])
    trial.suggest_categorical("activation_fn", ["tanh", "relu"])


def sample_natural(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    _sample_shared(trial, n_envs)
    trial.suggest_float("cg_damping", 0.01, 1.0, log=True)
    trial.suggest_float("momentum", 0.0, 0.8)
    trial.suggest_int("n_critic_updates", 3, 20)
    return convert(trial.params)


def sample_ppo(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    _sample_shared(trial, n_envs)
    trial.suggest_int("n_epochs", 3, 20)
    trial.suggest_float("ent_coef", 1e-6, 0.03, log=True)
    return convert(trial.params)
