"""Adds our algorithms, their hyperparameters and their search spaces to RL Zoo."""

import contextlib
import functools
import pathlib
from typing import Any

from rl_zoo3 import hyperparams_opt, utils
from rl_zoo3.exp_manager import ExperimentManager

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from sb3_trust.arguments import arguments
from sb3_trust.zoo import search

# "trpo" stays sb3-contrib's, or the logs of the two would mix.
ALGORITHMS: dict[str, Any] = {"npg": NPG, "trust_trpo": TRPO, "kl_ppo": AdaptiveKLPPO}
HYPERPARAMS = pathlib.Path(__file__).with_name("hyperparams.yml")


@functools.cache
def register() -> None:
    """Make ``npg``, ``trust_trpo`` and ``kl_ppo`` known to RL Zoo, in this process. A second call does nothing."""
    for name, cls in ALGORITHMS.items():
        utils.ALGOS[name] = cls
        hyperparams_opt.HYPERPARAMS_SAMPLER[name] = search.sample_ppo if cls is AdaptiveKLPPO else search.sample_natural
        hyperparams_opt.HYPERPARAMS_CONVERTER[name] = search.convert

    # The Zoo has no hook for another package's hyperparameter file, nor for further schedules.
    read = ExperimentManager.read_hyperparameters

    @functools.wraps(read)
    def read_hyperparameters(manager: ExperimentManager) -> tuple[dict[str, Any], dict[str, Any]]:
        if manager.algo not in ALGORITHMS:
            return read(manager)
        if pathlib.Path(manager.config) == pathlib.Path(utils.__file__).parent / "hyperparams" / f"{manager.algo}.yml":
            manager.config = str(HYPERPARAMS)
        hyperparams, saved = read(manager)
        return _parsed(hyperparams, ALGORITHMS[manager.algo]), saved

    ExperimentManager.read_hyperparameters = read_hyperparameters  # type: ignore[method-assign, assignment]


def _parsed(hyperparams: dict[str, Any], cls: type) -> dict[str, Any]:
    """Turn ``lin_0.02`` into a schedule for ``target_kl``, and ``1e-3``, which YAML reads as text, into a number."""
    parsed = {name: value for name, value in hyperparams.items() if value is not None or "clip_range" not in name}
    for name in parsed.keys() & {*arguments(cls), "n_timesteps"}:
        if isinstance(value := parsed[name], str):
            with contextlib.suppress(ValueError):  # Other text is left for the algorithm, which names what is wrong.
                linear = name == "target_kl" and value.startswith("lin_")
                parsed[name] = utils.linear_schedule(value.removeprefix("lin_")) if linear else float(value)
    return parsed
