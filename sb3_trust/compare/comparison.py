"""The comparison, from request to report."""

import functools
import pathlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import filelock
import gymnasium as gym
import joblib

from sb3_trust.compare import document, plan, pool, recorder, reuse, store
from sb3_trust.compare.checks import CompareError, count, listed
from sb3_trust.compare.document import Comparison
from sb3_trust.compare.records import Record, key_of
from sb3_trust.compare.run import Failure, Run
from sb3_trust.compare.store import Source
from sb3_trust.compare.tables import Ranges, Target

Env = str | Callable[..., gym.Env]
Algo = str | type
Wrapper = Env | tuple[Env, Mapping[str, Any]]

_PRELOAD = ("sb3_trust.compare.run", "torch._dynamo")  # The first optimizer imports the latter, which takes seconds.


def compare(
    env: Env | Iterable[Env] | Mapping[str, Env],
    algos: Algo | Iterable[Algo] | Mapping[str, Algo],
    steps: float,
    seeds: int | Iterable[int] = 5,
    *,
    out: Source,
    algo_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Wrapper] = (),
    flatten: bool = False,
    n_envs: int = 1,
    normalize: bool = False,
    eval_episodes: int = 0,
    eval_points: int = 1,
    info_keys: Iterable[str] = (),
    save_models: bool = False,
    reuse_outdated: bool = False,
    target_return: Target = None,
    baseline: str | None = None,
    score_ranges: Ranges | None = None,
    formats: Iterable[str] = ("png",),
    jobs: int | None = None,
    progress_bar: bool = True,
) -> Comparison:
    """Train every algorithm on every environment with every seed, and report on all that ``out`` then holds.

    A run that ``out`` already has is reused, unless its code or data have changed: then it is set aside and trained
    again. A run that fails is returned in ``failures``. ``report`` describes the four arguments that shape the report.

    :param env: Ids (``module:Env-v0`` imports the module first) or factories; a dict gives them labels.
    :param algos: Names (npg, trpo, kl_ppo, ppo, a2c, sac, contrib_trpo) or classes; a dict gives them labels.
    :param steps: Environment steps in each run.
    :param seeds: The seeds, or how many, counting from 0.
    :param out: The folder for the results.
    :param algo_kwargs: Constructor arguments by label. They may also set ``policy``, ``n_envs`` and ``normalize``.
    :param env_kwargs: Arguments for ``gym.make``, or for the factories.
    :param wrappers: Innermost first. Each is a callable or a name, alone or in a pair with its arguments.
    :param flatten: Flatten the observations, after the wrappers.
    :param n_envs: Environments in each run.
    :param normalize: Wrap them in VecNormalize, with the model's discount. Returns are reported unnormalized.
    :param eval_episodes: Deterministic episodes to play at each point of evaluation.
    :param eval_points: How many such points there are, evenly spread. The last is the end of the run.
    :param info_keys: Keys of ``info`` to sum over each episode. ``KEY:last``, ``KEY:mean``, ``KEY:max`` and
        ``KEY:min`` take that instead. ``is_success``, ``cost`` and the keys of a ``cost_limit`` need no asking.
    :param save_models: Save each model that is trained, in ``out/models``.
    :param reuse_outdated: Reuse runs even if their code or data have changed.
    :param jobs: Runs at a time. None is one for each core.
    :param progress_bar: Show the runs finished.
    :raises CompareError: Before any training, if the request is wrong or clashes with what ``out`` holds.
    """
    jobs = joblib.cpu_count() if jobs is None else count("jobs", jobs)
    seeds, info_keys, folder = plan.seed_list(seeds), listed(info_keys), _folder(out)
    shared = {"steps": steps, "n_envs": n_envs, "normalize": normalize}
    shared |= {"eval_episodes": eval_episodes, "eval_points": eval_points}
    making = {"env_kwargs": dict(env_kwargs or {}), "wrappers": listed(wrappers), "flatten": flatten}
    setups = plan.setups(env, algos, algo_kwargs or {}, shared | making, info_keys)
    options = document.Options(target_return, baseline, score_ranges or {}, listed(formats))
    options.check([*(setup.header for setup in setups), *store.in_folder(folder).values()])
    plan.add_fingerprints(setups, jobs)
    runs = [setup._replace(seed=seed) for seed in seeds for setup in setups]
    with _claim(folder):
        (folder / "runs").mkdir(exist_ok=True)
        missing, outdated, notes = reuse.decide(folder, runs, reuse_outdated)
        if outdated:
            notes.append(f"The outdated runs were moved to {reuse.set_aside(folder, outdated).relative_to(folder)}.")
        _say(notes)
        failures = _train(folder, missing, save_models, jobs, progress_bar)
        records = store.load(folder)
        asked = {run.key for run in runs}
        gaps = _gaps(folder, [record for record in records if key_of(record) in asked], info_keys, save_models)
        gaps += reuse.mixed(records)
        _say(gaps)
        return document.write(folder, records, options, failures, notes + gaps)


def report(
    sources: Source | Iterable[Source],
    *,
    out: Source,
    target_return: Target = None,
    baseline: str | None = None,
    score_ranges: Ranges | None = None,
    formats: Iterable[str] = ("png",),
) -> Comparison:
    """Report on stored runs, without training or making any environment.

    :param sources: Comparisons' folders and exported files, as for ``load``.
    :param out: The folder for the report. It may be one of the sources.
    :param target_return: The return that steps and seconds are counted to: a number, the label of an algorithm for
        its final return, or a dict of these by environment. None is the lowest final return.
    :param baseline: The label that the probability of improvement refers to. None is ``ppo``, if it is there.
    :param score_ranges: By environment, the returns that score 0 and 1. Others get a range from their runs.
    :param formats: Of the plots: any of png, pdf and svg.
    """
    records, folder = store.load(sources), _folder(out)
    if not records:
        raise CompareError(f"There are no runs in {', '.join(map(str, listed(sources)))}.")
    options = document.Options(target_return, baseline, score_ranges or {}, listed(formats))
    options.check(records)
    with _claim(folder):
        _say(notes := reuse.mixed(records))
        return document.write(folder, records, options, [], notes)


def _folder(out: Source) -> pathlib.Path:
    return pathlib.Path(out).expanduser().absolute()


def _say(notes: list[str]) -> None:
    sys.stderr.writelines(f"{note}\n" for note in notes)


def _claim(folder: pathlib.Path) -> filelock.AcquireReturnProxy:
    text = folder / "report.md"
    ours = (folder / "runs").is_dir() or (
        text.is_file() and text.read_bytes().splitlines()[:1] == [document.TITLE.encode()]
    )
    if not ours and (taken := [path.name for path in document.files_in(folder)]):
        raise CompareError(f"{folder} holds {', '.join(taken)} from something else. Use another output folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise CompareError(f"Another comparison is running in {folder}.") from error
    except OSError as error:
        raise CompareError(f"{folder} cannot be the output folder: {error}") from error


def _train(folder: pathlib.Path, runs: list[Run], save_models: bool, jobs: int, progress_bar: bool) -> list[Failure]:
    paths = [store.path_of(folder, *run.key) for run in runs]
    logs = [path.with_suffix(".log") for path in paths]
    calls = [functools.partial(run.execute, path, save_models) for run, path in zip(runs, paths, strict=True)]
    failures = []
    for run, log, outcome in zip(runs, logs, pool.execute(calls, jobs, logs, _PRELOAD, progress_bar), strict=True):
        if outcome.error:
            failures.append(Failure(*run.key, outcome.error, log))
        else:
            log.unlink()
    return failures


def _gaps(folder: pathlib.Path, records: list[Record], info_keys: list[str], save_models: bool) -> list[str]:
    """What was asked for and is missing, since an environment never gave it or a reused run did not keep it."""
    asked = recorder.metrics(info_keys).items() - recorder.metrics([]).items()
    lacking = {
        f"number for info[{key!r}]": [run for run in records if name not in run["info_sums"]]
        for name, (key, _) in sorted(asked)
    }
    if save_models:
        models = [store.model_files(store.path_of(folder, *key_of(run)))[0] for run in records]
        lacking["saved model"] = [run for run, model in zip(records, models, strict=True) if not model.exists()]
    return [f"{len(runs)} of {len(records)} runs have no {what}." for what, runs in lacking.items() if runs]
