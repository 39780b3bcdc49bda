"""Adds our algorithms, their hyperparameters and their search spaces to RL Zoo."""

import functools
import pathlib
from typing import Any

from rl_zoo3 import exp_manager, hyperparams_opt, utils
from rl_zoo3.callbacks import TrialEvalCallback
from rl_zoo3.exp_manager import ExperimentManager

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from sb3_trust.zoo import masks, search, values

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
    # The Zoo has no hooks for the rest, so its functions are wrapped. Other algorithms pass through unchanged.
    _read_our_hyperparameters()
    _share_gamma_with_vec_normalize()
    masks.use_in_evaluation(ALGORITHMS)
    masks.use_in_enjoy(ALGORITHMS)


def _read_our_hyperparameters() -> None:
    read = ExperimentManager.read_hyperparameters

    @functools.wraps(read)
    def read_hyperparameters(manager: ExperimentManager) -> tuple[dict[str, Any], dict[str, Any]]:
        if manager.algo not in ALGORITHMS:
            return read(manager)
        if pathlib.Path(manager.config) == pathlib.Path(utils.__file__).parent / "hyperparams" / f"{manager.algo}.yml":
            manager.config = str(HYPERPARAMS)
        hyperparams, saved = read(manager)
        cls = ALGORITHMS[manager.algo]
        # The second dict is saved as config.yml, which `enjoy` reads.
        return values.with_schedules(values.typed(hyperparams, cls), cls), type(saved)(values.typed(saved, cls))

    ExperimentManager.read_hyperparameters = read_hyperparameters


def _share_gamma_with_vec_normalize() -> None:
    """The Zoo does so only for a gamma that the file gives, not for a default or a trial's."""
    setup = ExperimentManager.setup_experiment

    def share(model: Any, gamma: float | None = None) -> None:
        if type(model) in ALGORITHMS.values() and (normalizer := model.get_vec_normalize_env()):
            normalizer.gamma = model.gamma if gamma is None else gamma

    @functools.wraps(setup)
    def setup_experiment(manager: ExperimentManager) -> Any:
        if result := setup(manager):
            share(result[0], manager.normalize_kwargs.get("gamma"))
        return result

    class TrialCallback(TrialEvalCallback):
        """The one thing that is handed a trial's model before it learns."""

        def init_callback(self, model: Any) -> None:
            share(model)
            super().init_callback(model)

    ExperimentManager.setup_experiment = setup_experiment
    exp_manager.TrialEvalCallback = TrialCallback
