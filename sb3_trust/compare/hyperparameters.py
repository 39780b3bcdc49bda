"""The arguments that a model really has, once its defaults are filled in."""

import inspect
from typing import Any

from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule

from sb3_trust.compare.describe import describe, without_digests

_NOT_HYPERPARAMETERS = {"self", "env", "seed", "verbose", "tensorboard_log", "stats_window_size", "policy"}


def resolved(model: Any) -> dict[str, Any]:
    """Each constructor argument that the model keeps as an attribute, and the shape of its policy."""
    names: list[str] = []
    for cls in type(model).__mro__:
        parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
        names += [parameter.name for parameter in parameters if not parameter.name.startswith("_")]
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            break
    values = {name: getattr(model, name) for name in names if hasattr(model, name) and name not in _NOT_HYPERPARAMETERS}
    values |= {"policy": type(model.policy), "n_envs": model.n_envs, "device": str(model.device)}
    values |= {name: getattr(model.policy, name, None) for name in ("net_arch", "activation_fn", "optimizer_class")}
    return without_digests(describe({name: _unwrapped(value) for name, value in values.items()}))


def cost_limits(limit: Any) -> dict[str, float]:
    """A ``cost_limit`` argument by key of ``info``. A schedule gives the value at which it ends."""
    limits = {} if limit is None else limit if isinstance(limit, dict) else {"cost": limit}
    return {key: float(value(0.0) if callable(value) else value) for key, value in limits.items()}


def _unwrapped(value: Any) -> Any:
    """SB3 turns some numbers into constant schedules."""
    value = value.value_schedule if isinstance(value, FloatSchedule) else value
    return value.val if isinstance(value, ConstantSchedule) else value
