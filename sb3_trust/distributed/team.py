"""Keeps SB3's state in step across ranks: seeds, weights, step counts, episodes, VecNormalize and callbacks."""

from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback, ProgressBarCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_trust.collect.callbacks import walk
from sb3_trust.distributed.world import World
from sb3_trust.policy.parameters import state_tensors


class Team:
    """Lasts for one call to ``learn``, which every rank makes."""

    def __init__(self, model: Any, world: World, new_env: bool) -> None:
        self._model, self._world = model, world
        shape = model.n_steps, model.n_envs, [tuple(p.shape) for p in model.policy.parameters()]
        own = {
            "shape": shape,
            "seed": model.seed if model.seed is not None and not model.num_timesteps else int(th.randint(2**30, ())),
            "untouched": model._untouched(),
            "state": {name: getattr(model, name) for name in ("num_timesteps", *model._update_state)},
            "optimizer": model.policy.optimizer.state_dict() if world.rank == 0 else None,
            "statistics": self._statistics(),
        }
        first, *others = world.gather(own)
        if any(other["shape"] != first["shape"] for other in others):
            raise ValueError(
                "All ranks must have the same n_steps, number of environments and policy. "
                "For independent runs under torchrun, pass distributed=False."
            )
        world.broadcast(state_tensors(model.policy))
        vars(model).update(first["state"])
        model._mark_untouched(first["untouched"])
        model.policy.optimizer.load_state_dict(first["optimizer"])
        self._set_statistics(first["statistics"])
        if new_env:
            model.set_random_seed(first["seed"] + world.rank * model.n_envs)
            model._last_obs = None
        if world.rank:
            model.set_logger(Logger(None, []))

    def _statistics(self) -> list[RunningMeanStd]:
        wrapper = self._model.get_vec_normalize_env()
        observations = getattr(wrapper, "obs_rms", {})
        returns = [] if wrapper is None else [wrapper.ret_rms]
        return [*(observations.values() if isinstance(observations, dict) else [observations]), *returns]

    def _set_statistics(self, values: list[RunningMeanStd]) -> None:
        self._agreed = [value.copy() for value in values]
        for statistic, value in zip(self._statistics(), values, strict=True):
            vars(statistic).update(vars(value.copy()))

    def prepare(self, callback: BaseCallback) -> None:
        """Leave files and messages to rank 0. The others still evaluate, so that scripts can read the results."""
        if self._world.rank == 0:
            return
        for child in walk(callback):
            if isinstance(child, EvalCallback):
                child.verbose, child.log_path, child.best_model_save_path = 0, None, None
            elif isinstance(child, CheckpointCallback):
                child.save_freq = 2**62

    def begin_rollout(self) -> None:
        model = self._model
        self._start = model.num_timesteps
        self._known = [list(buffer) for buffer in (model.ep_info_buffer, model.ep_success_buffer)]
        self._old_episodes = {id(episode) for episode in model.ep_info_buffer}
        model.ep_success_buffer.clear()

    def end_rollout(self, finished: bool) -> bool:
        """Merge what each rank saw. Returns whether all of them finished."""
        model = self._model
        episodes = [episode for episode in model.ep_info_buffer if id(episode) not in self._old_episodes]
        increments = [_increment(*pair) for pair in zip(self._agreed, self._statistics(), strict=True)]
        steps = (model.num_timesteps - self._start) // self._world.size
        reports = self._world.gather((finished, steps, episodes, list(model.ep_success_buffer), increments))
        all_finished, all_steps, all_episodes, all_successes, all_increments = zip(*reports, strict=True)

        model.num_timesteps = self._start + sum(all_steps)
        buffers = model.ep_info_buffer, model.ep_success_buffer
        for buffer, known, news in zip(buffers, self._known, (all_episodes, all_successes), strict=True):
            buffer.clear()
            buffer.extend(known + _interleave(news))
        for increments in all_increments:
            for statistic, increment in zip(self._agreed, increments, strict=True):
                if increment is not None:
                    statistic.update_from_moments(*increment)
        self._set_statistics(self._agreed)
        return all(all_finished)


class TeamProgressBar(ProgressBarCallback):
    """Counts the steps of all ranks."""

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self.model._num_timesteps_at_start - self.pbar.n)
        return True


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
