"""Measures a run from inside its environment. A callback would slow the algorithms down unequally."""

import collections
import math
import numbers
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_trust.compare.checks import CompareError
from sb3_trust.compare.records import BINS

_NUMBER = (float, int, np.bool_, numbers.Real)
_FOLDS: dict[str, Callable[[float, float], float]] = {
    **dict.fromkeys(("sum", "mean"), float.__add__),
    **{"max": max, "min": min, "last": lambda _, value: value},
}

Metrics = dict[str, tuple[str, str]]
"""By the name of its column: a key of ``info``, and how its values over an episode become one."""


def metrics(info_keys: Iterable[str]) -> Metrics:
    """Each entry is KEY, for its sum over an episode, or KEY:HOW. Success and cost are always looked for."""
    found = {"success_rate": ("is_success", "last")}
    for entry in ("cost", *info_keys):
        if not isinstance(entry, str) or not entry:
            raise CompareError(f"An info key must be a name, not {entry!r}.")
        key, _, how = entry.rpartition(":")
        key, how = (key, how) if key and how in _FOLDS else (entry, "sum")
        if key != "is_success" or ":" in entry:
            found[f"info/{key}" if how == "sum" else f"info/{key}:{how}"] = (key, how)
    return found


def short(value: float, digits: int = 7) -> float | int | None:
    """``value`` as it is stored."""
    if not math.isfinite(value):
        return None
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e9 else rounded


class Episodes(VecEnvWrapper):
    """Hands each finished episode's return and metrics to ``finish``. A metric that an episode lacks counts as 0."""

    def __init__(self, venv: VecEnv, metrics: Metrics) -> None:
        super().__init__(venv)
        self._metrics = [(name, key, _FOLDS[how]) for name, (key, how) in metrics.items()]
        self._keys = {"episode", *(key for key, _ in metrics.values())}
        self._means = {name for name, (_, how) in metrics.items() if how == "mean"}
        self.totals: dict[str, float] = collections.defaultdict(float)
        self.steps, self.next_mark = 0, math.inf

    def reset(self) -> Any:
        self._running: list[dict[str, float]] = [{} for _ in range(self.num_envs)]
        return self.venv.reset()

    def step_wait(self) -> Any:
        result = self.venv.step_wait()
        self.steps += self.num_envs
        for index, info in enumerate(result[3]):
            if not self._keys.isdisjoint(info):  # Most steps cost this one test.
                self._read(info, self._running[index], result[2][index])
        if self.steps >= self.next_mark:
            self.mark()
        return result

    def _read(self, info: dict[str, Any], running: dict[str, float], done: bool) -> None:
        for name, key, fold in self._metrics:
            if key in info:
                value = info[key]
                value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
                if isinstance(value, _NUMBER):
                    running[name] = fold(running[name], float(value)) if name in running else float(value)
        if done:
            episode = info["episode"]
            running.update({name: running[name] / episode["l"] for name in self._means & running.keys()})
            self.finish({"return": float(episode["r"]), **running})
            running.clear()

    def mark(self) -> None:
        """Called at each step from ``next_mark`` on."""

    def finish(self, episode: dict[str, float]) -> None:
        for name, value in episode.items():
            self.totals[name] += value


class Recorder(Episodes):
    """Bins the episodes by the step at which they end, and keeps the clock."""

    def __init__(self, venv: VecEnv, metrics: Metrics, budget: int) -> None:
        super().__init__(venv, metrics)
        self.budget, self.episodes = budget, [0] * BINS
        self.sums: dict[str, list[float]] = collections.defaultdict(lambda: [0.0] * BINS)
        self.elapsed: list[float] = []
        self.start(lambda: None)

    def start(self, at_mark: Callable[[], None]) -> None:
        """Start the clock. ``at_mark`` is called off the clock, at the first step and as each bin ends."""
        self._at_mark, self.next_mark, self._started = at_mark, 0.0, time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def bin_of(self, steps: int) -> int:
        return min(max(steps * BINS - 1, 0) // self.budget, BINS - 1)

    def finish(self, episode: dict[str, float]) -> None:
        if self.steps - self.num_envs < self.budget:
            index = self.bin_of(self.steps)
            self.episodes[index] += 1
            for name, value in episode.items():
                self.sums[name][index] += value

    def mark(self) -> None:
        seconds, ended = self.seconds(), min(self.steps * BINS // self.budget, BINS)
        self.elapsed += [seconds] * (ended - len(self.elapsed))
        self.next_mark = (ended + 1) * self.budget / BINS if ended < BINS else math.inf
        self._at_mark()
        self._started = time.perf_counter() - seconds


class TrainLog(KVWriter):
    """An output of SB3's logger that averages each ``train/`` number over each bin.

    :param lag: The steps from an update to the writing of its numbers. On-policy algorithms first collect a rollout.
    """

    def __init__(self, recorder: Recorder, lag: int) -> None:
        self._recorder, self.lag = recorder, lag
        self._values: dict[str, dict[int, list[float]]] = collections.defaultdict(dict)

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        index = self._recorder.bin_of(step - self.lag)
        for name, value in key_values.items():
            if name.startswith("train/") and isinstance(value, _NUMBER):
                self._values[name].setdefault(index, []).append(float(value))

    def close(self) -> None:
        pass

    def series(self) -> dict[str, list[float | None]]:
        return {
            name: [short(sum(bins[i]) / len(bins[i]), 4) if i in bins else None for i in range(BINS)]
            for name, bins in sorted(self._values.items())
        }
