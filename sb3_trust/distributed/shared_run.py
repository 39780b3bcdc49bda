"""Keeps SB3's state in step across ranks: weights, step counts, episodes, VecNormalize and callbacks."""

from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback, ProgressBarCallback
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_trust.compat.callbacks import walk
from sb3_trust.distributed.world import World


class SharedRun:
    """Lasts for one call to ``learn``, which every rank makes."""

    def __init__(self, model: Any, world: World) -> None:
        self._model, self._world = model, world

    def begin[T](self, weights: list[th.Tensor], extra: T) -> T:
        """Give every rank the weights, optimizer and VecNormalize statistics of rank 0, and return its ``extra``."""
        model, world = self._model, self._world
        shape = model.n_steps, model.n_envs, [tuple(p.shape) for p in model.policy.parameters()]
        optimizer = model.policy.optimizer.state_dict() if world.rank == 0 else None
        first, *others = world.gather((shape, optimizer, _statistics(model), extra))
        if any(other[0] != first[0] for other in others):
            raise ValueError(
                "All ranks must have the same n_steps, number of environments and policy. "
                "For independent runs under torchrun, pass distributed=False."
            )
        world.broadcast(weights)
        model.policy.optimizer.load_state_dict(first[1])
        self._agreed = [statistic.copy() for statistic in first[2]]
        _set_statistics(model, self._agreed)
        return first[3]

    def callbacks(self, callback: BaseCallback, progress_bar: bool) -> list[BaseCallback] | BaseCallback:
        """Leave files and messages to rank 0. The others still evaluate, so that scripts can read the results."""
        if self._world.rank == 0:
            return [callback, _ProgressBar()] if progress_bar else callback
        for child in walk(callback):
            if isinstance(child, EvalCallback):
                child.verbose, child.log_path, child.best_model_save_path = 0, None, None
            elif isinstance(child, CheckpointCallback):
                child.save_freq = 2**62
        return callback

    def rollout(self, collect: Callable[[], bool]) -> bool:
        """Collect on every rank, and merge what they saw. Returns whether all of them finished."""
        model, world, agreed, start = self._model, self._world, self._agreed, self._model.num_timesteps
        buffers = model.ep_info_buffer, model.ep_success_buffer
        known = [list(buffer) for buffer in buffers]
        model.ep_success_buffer.clear()
        with world.together():
            finished = collect()

        old_episodes = set(map(id, known[0]))
        episodes = [episode for episode in model.ep_info_buffer if id(episode) not in old_episodes]
        increments = [_increment(*pair) for pair in zip(agreed, _statistics(model), strict=True)]
        steps = (model.num_timesteps - start) // world.size
        reports = world.gather((finished, steps, episodes, list(model.ep_success_buffer), increments))
        all_finished, all_steps, all_episodes, all_successes, all_increments = zip(*reports, strict=True)

        model.num_timesteps = start + sum(all_steps)
        for buffer, before, news in zip(buffers, known, (all_episodes, all_successes), strict=True):
            buffer.clear()
            buffer.extend(before + _interleave(news))
        for increments in all_increments:
            for statistic, increment in zip(agreed, increments, strict=True):
                if increment is not None:
                    statistic.update_from_moments(*increment)
        _set_statistics(model, agreed)
        return all(all_finished)


class _ProgressBar(ProgressBarCallback):
    """Counts the steps of all ranks."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._start = self.model.num_timesteps

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self._start - self.pbar.n)
        return True


def _statistics(model: Any) -> list[RunningMeanStd]:
    wrapper = model.get_vec_normalize_env()
    observations = getattr(wrapper, "obs_rms", {})
    returns = [] if wrapper is None else [wrapper.ret_rms]
    return [*(observations.values() if isinstance(observations, dict) else [observations]), *returns]


def _set_statistics(model: Any, values: list[RunningMeanStd]) -> None:
    for statistic, value in zip(_statistics(model), values, strict=True):
        vars(statistic).update(vars(value.copy()))


def _increment(before: RunningMeanStd, after: RunningMeanStd) -> tuple[Any, Any, float] | None:
    """The mean, variance and count of the samples that turned ``before`` into ``after``."""
    count = after.count - before.count
    if count < 0.5:
        return None
    shift = (after.mean - before.mean) * after.count / count
    squares = after.var * after.count - before.var * before.count - shift**2 * before.count * count / after.count
    return before.mean + shift, (squares / count).clip(min=0), count


def _interleave(lists: tuple[list[Any], ...]) -> list[Any]:
    """In proportion, so that a window on the end holds some of every list."""
    placed = [((index + 1) / len(items), item) for items in lists for index, item in enumerate(items)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]
