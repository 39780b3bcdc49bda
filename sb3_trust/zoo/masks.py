"""Makes RL Zoo pass action masks where it plays one of our masked policies."""

import collections
import functools
import importlib
import types
from typing import Any

from stable_baselines3.common import callbacks

from sb3_trust import evaluation


def use_in_evaluation(algorithms: dict[str, Any]) -> None:
    """For EvalCallback, which evaluates during training and scores the trials of a search."""
    plain = callbacks.evaluate_policy

    @functools.wraps(plain)
    def evaluate_policy(model: Any, *args: Any, **kwargs: Any) -> Any:
        evaluate: Any = evaluation.evaluate_policy if isinstance(model, tuple(algorithms.values())) else plain
        return evaluate(model, *args, **kwargs)

    callbacks.evaluate_policy = evaluate_policy


def use_in_enjoy(algorithms: dict[str, Any]) -> None:
    """``enjoy`` makes its environment, then loads the model and calls ``predict`` with the observation alone."""
    enjoy: Any = importlib.import_module("rl_zoo3.enjoy")
    create, made = enjoy.create_test_env, types.SimpleNamespace()

    @functools.wraps(create)
    def create_test_env(*args: Any, **kwargs: Any) -> Any:
        made.env = create(*args, **kwargs)
        return made.env

    def load(cls: Any, *args: Any, **kwargs: Any) -> Any:
        model = cls.load(*args, **kwargs)
        model.predict = evaluation.with_masks(model, made.env).predict
        return model

    loaders = {name: types.SimpleNamespace(load=functools.partial(load, cls)) for name, cls in algorithms.items()}
    enjoy.create_test_env, enjoy.ALGOS = create_test_env, collections.ChainMap(loaders, enjoy.ALGOS)
