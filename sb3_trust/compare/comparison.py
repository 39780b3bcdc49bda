"""The comparison, from request to report."""

import math
import numbers
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import filelock
import gymnasium as gym
import joblib
import pandas as pd

from sb3_trust.compare import report, store
from sb3_trust.compare.plan import CompareError, count, plan
from sb3_trust.compare.pool import Failure, execute
from sb3_trust.compare.tables import Target

Env = str | Callable[[], gym.Env]
Algo = str | type


class Comparison(NamedTuple):
    summary: pd.DataFrame
    """A row for each environment and algorithm in the folder, as in summary.csv."""
    failures: list[Failure]
    report: pathlib.Path


def compare(
    env: Env | Iterable[Env] | Mapping[str, Env],
    algos: Algo | Iterable[Algo] | Mapping[str, Algo],
    steps: float,
    seeds: int | Iterable[int] = 5,
    *,
    out: str | os.PathLike[str],
    algo_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
    n_envs: int = 1,
    normalize: bool = False,
    target_return: Target = None,
    eval_episodes: int = 0,
    jobs: int | None = None,
    progress_bar: bool = True,
) -> Comparison:
    """Train every algorithm on every environment with every seed, and report on all that ``out`` then holds.

    Runs that ``out`` already has are not repeated. A run that fails is returned in ``failures``.

    :param env: Ids (``module:Env-v0`` imports the module first) or factories; a dict gives them labels.
    :param algos: Names (npg, trpo, kl_ppo, ppo, a2c, contrib_trpo) or classes; a dict gives them labels.
    :param steps: Environment steps in each run.
    :param seeds: The seeds, or how many, counting from 0.
    :param out: The folder for the results.
    :param algo_kwargs: Constructor arguments by label. They may also set ``policy``, ``n_envs`` and ``normalize``.
    :param n_envs: Environments in each run.
    :param normalize: Wrap them in VecNormalize. Returns are reported unnormalized.
    :param target_return: The return that steps and seconds are counted to: a number, the label of an algorithm for
        its final return, or a dict of these by environment. None is the lowest final return.
    :param eval_episodes: Deterministic episodes to play after each run.
    :param jobs: Runs at a time. None is one for each core.
    :param progress_bar: Show the runs finished.
    :raises CompareError: Before any training, if the request is wrong or clashes with what ``out`` holds.
    """
    shared = {"steps": count("steps", steps), "eval_episodes": count("eval_episodes", eval_episodes, low=0)}
    jobs = joblib.cpu_count() if jobs is None else count("jobs", jobs)
    runs = plan(env, algos, algo_kwargs or {}, seeds, shared | {"n_envs": n_envs, "normalize": normalize})
    folder = pathlib.Path(out).expanduser().absolute()
    _check_target(target_return, [run.header for run in runs] + store.read(folder))
    with _claim(folder):
        failures = execute(folder, store.missing(folder, runs), jobs, progress_bar)
        summary = report.write(folder, store.read(folder), failures, target_return)
    return Comparison(summary, failures, folder / "report.md")


def _check_target(target: Target, headers: list[dict[str, Any]]) -> None:
    envs, labels = ({header[name] for header in headers} for name in ("env", "algo"))
    if isinstance(target, Mapping) and target.keys() - envs:
        raise CompareError(
            f"target_return names {sorted(target.keys() - envs)}, but the environments are {sorted(envs)}."
        )
    for goal in target.values() if isinstance(target, Mapping) else [target]:
        if not (goal is None or (isinstance(goal, numbers.Real) and math.isfinite(goal)) or str(goal) in labels):
            raise CompareError(f"target_return must be a number or one of {sorted(labels)}, not {goal!r}.")


def _claim(folder: pathlib.Path) -> filelock.AcquireReturnProxy:
    if not (folder / "runs").is_dir() and (taken := [name for name in report.FILES if (folder / name).exists()]):
        raise CompareError(f"{folder} holds {', '.join(taken)} from something else. Use another output folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise CompareError(f"Another comparison is running in {folder}.") from error
    except OSError as error:
        raise CompareError(f"{folder} cannot be the output folder: {error}") from error
