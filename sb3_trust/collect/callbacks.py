"""What the collector needs to know about a tree of callbacks."""

from collections.abc import Iterator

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
    return not all(is_empty(each) or (type(each) in _BLIND and "_on_step" not in vars(each)) for each in walk(callback))
