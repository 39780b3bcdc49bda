"""What the collector needs to know about a tree of callbacks, and what those may read."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch as th
from stable_baselines3.common import callbacks as sb3

_BLIND = (
    *(sb3.CallbackList, sb3.CheckpointCallback, sb3.EvalCallback, sb3.EveryNTimesteps, sb3.ProgressBarCallback),
    *(sb3.StopTrainingOnMaxEpisodes, sb3.StopTrainingOnNoModelImprovement, sb3.StopTrainingOnRewardThreshold),
)


def walk(callback: sb3.BaseCallback) -> Iterator[sb3.BaseCallback]:
    """``callback`` and all that SB3's containers hold inside it."""
    yield callback
    children = callback.callbacks if isinstance(callback, sb3.CallbackList) else []
    for child in (*children, getattr(callback, "callback", None), getattr(callback, "callback_on_new_best", None)):
        if isinstance(child, sb3.BaseCallback):
            yield from walk(child)


def is_empty(callback: sb3.BaseCallback) -> bool:
    """Whether it is what SB3 makes of ``callback=None``."""
    return type(callback) is sb3.ConvertCallback and callback.callback is None


def may_watch(callback: sb3.BaseCallback) -> bool:
    """Whether anything in the tree might read a step's values or log-probabilities, or change the policy."""
    return not all(
        is_empty(each) or (_is_blind(type(each)) and "_on_step" not in vars(each)) for each in walk(callback)
    )


def _is_blind(cls: type) -> bool:
    """A class of ours says so itself. Its subclasses do not inherit that."""
    return cls in _BLIND or vars(cls).get("reads_no_step", False)


def on_step_with_distribution(callback: sb3.BaseCallback, policy: Any, latent: Any, masks: Any) -> bool:
    """``callback.on_step()``, during which ``policy.action_dist`` is that of this step's last hidden layer.

    Building it costs as much as the rest of a step, and few callbacks look. So the object is given a subclass that
    builds it at the first touch, and then turns back into its own class.
    """
    distribution = policy.action_dist
    own: Any = type(distribution)
    pending = vars(distribution)
    pending["build"] = functools.partial(set_distribution, policy, latent, masks)
    distribution.__class__ = _built_when_touched(own)
    try:
        return callback.on_step()
    finally:
        distribution.__class__ = own
        pending.pop("build", None)


def set_distribution(policy: Any, latent: Any, masks: Any) -> None:
    """Leave ``policy.action_dist`` as the policy's ``forward`` would have."""
    with th.no_grad():
        distribution = policy._get_action_dist_from_latent(th.from_numpy(latent))
        if masks is not None:
            distribution.apply_masking(masks)


@functools.cache
def _built_when_touched(own: Any) -> Callable[..., Any]:
    def touch(distribution: Any, name: str) -> Any:
        distribution.__class__ = own
        vars(distribution).pop("build")()
        return getattr(distribution, name)

    return type(own)(own.__name__, (own,), {"__getattribute__": touch})
