"""From what the user asked for to a list of runs, each of which is known to start."""

import collections
import numbers
import pkgutil
from collections.abc import Mapping
from typing import Any

from sb3_trust.compare import environments, fingerprint, hyperparameters, recorder
from sb3_trust.compare.checks import CompareError, count, listed, refusing
from sb3_trust.compare.describe import Hasher, describe
from sb3_trust.compare.records import BINS
from sb3_trust.compare.run import Run

ALGORITHMS = {
    "npg": "sb3_trust:NPG",
    "trpo": "sb3_trust:TRPO",
    "kl_ppo": "sb3_trust:AdaptiveKLPPO",
    "ppo": "stable_baselines3:PPO",
    "a2c": "stable_baselines3:A2C",
    "sac": "stable_baselines3:SAC",
    "contrib_trpo": "sb3_contrib:TRPO",
}
_PER_ALGORITHM = ("n_envs", "normalize")


def setups(
    envs: Any, algos: Any, algo_kwargs: Mapping[str, Any], shared: dict[str, Any], info_keys: list[str]
) -> list[Run]:
    """A run of each algorithm on each environment, as yet without a seed or the fingerprints of its code.

    :param shared: The settings that are the same for all, unless an algorithm's arguments override them.
    """
    classes = {label: _algorithm(algo) for label, algo in _labelled("algorithm", algos).items()}
    if unknown := sorted(algo_kwargs.keys() - classes.keys()):
        raise CompareError(f"There are arguments for {unknown}, but the algorithms are {list(classes)}.")
    with refusing("cost_limit must be a number, a schedule or a dict of them"):
        limits = {label: hyperparameters.cost_limits(algo_kwargs.get(label, {}).get("cost_limit")) for label in classes}
    # Every algorithm records each limited cost, so that those without a limit can be held against it too.
    metrics = recorder.metrics([*info_keys, *(f"{key}:sum" for keys in limits.values() for key in keys)])
    envs, arguments, settings = _labelled("environment", envs), {}, {}
    for label, cls in classes.items():
        kwargs = arguments[label] = dict(algo_kwargs.get(label, {}))
        if reserved := sorted(kwargs.keys() & {"seed", "env"}):
            raise CompareError(f"{label}: the comparison sets {reserved} itself.")
        own = _checked(shared | {name: kwargs.pop(name) for name in _PER_ALGORITHM if name in kwargs})
        with refusing(f"The settings of {label} cannot be sent to another process"):
            settings[label] = describe({"algorithm": cls, "arguments": kwargs, **own})
    with refusing("A factory cannot be sent to another process"):
        descriptions = describe(envs)  # Before any is called, since a call can change the values that it reads.

    runs = []
    for env_label, env in envs.items():
        with refusing(f"Environment {env_label!r} cannot be made"):
            factory = environments.resolve(env, shared["env_kwargs"], shared["wrappers"], shared["flatten"])
            # A factory is in the settings. An id is too, but not what it was registered with.
            registration = {"the registration of its id": Hasher(factory.args).digest} if isinstance(env, str) else {}
            factory().close()
        for label, cls in classes.items():
            header: dict[str, Any] = {"env": env_label, "algo": label}
            header["settings"] = {"environment": descriptions[env_label], **settings[label]}
            header["limits"] = {f"info/{key}": limit for key, limit in limits[label].items()}
            run = Run(header, factory, cls, arguments[label], metrics, sources={}, seed=0)
            with refusing(f"{label} cannot start on {env_label}"):
                model, made = run.build(seeded=False)
                made.close()
                resolved = {"the resolved arguments": Hasher(hyperparameters.resolved(model)).digest}
            header["fingerprint"] = {"environment": dict(registration), "algorithm": resolved}
            runs.append(run)
    return runs


def add_fingerprints(runs: list[Run], jobs: int) -> None:
    factories = {run.header["env"]: run.factory for run in runs}
    of_env = dict(zip(factories, fingerprint.of_environments(list(factories.values()), jobs), strict=True))
    algorithms = {run.header["algo"]: (run.algorithm, run.kwargs) for run in runs}
    of_algo = {label: fingerprint.of_algorithm(*pair) for label, pair in algorithms.items()}
    for run in runs:
        env, algo = of_env[run.header["env"]], of_algo[run.header["algo"]]
        run.header["versions"] = fingerprint.versions(env, algo)
        run.header["fingerprint"]["environment"] |= env.parts
        run.header["fingerprint"]["algorithm"] |= algo.parts
        run.sources.update(env.files | algo.files)


def seed_list(seeds: Any) -> list[int]:
    seeds = range(count("seeds", seeds)) if isinstance(seeds, numbers.Real) else listed(seeds)
    seeds = list(dict.fromkeys(count("A seed", seed, low=0) for seed in seeds))
    if not seeds or max(seeds) >= 2**31:
        raise CompareError("seeds must be a count, or a list of at least one seed below 2**31.")
    return seeds


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    lowest = {"steps": 1, "n_envs": 1, "eval_episodes": 0, "eval_points": 1}
    settings = settings | {name: count(name, settings[name], low) for name, low in lowest.items()}
    for name in ("normalize", "flatten"):
        if not isinstance(settings[name], bool):
            raise CompareError(f"{name} must be True or False, not {settings[name]!r}.")
    if settings["eval_points"] > min(BINS, settings["steps"]):
        raise CompareError(f"eval_points can be {min(BINS, settings['steps'])} at most.")
    if settings["eval_points"] > 1 and not settings["eval_episodes"]:
        raise CompareError("eval_points needs eval_episodes, the number of episodes to play at each point.")
    return settings


def _labelled(what: str, items: Any) -> dict[str, Any]:
    if isinstance(items, Mapping):
        pairs = [(str(label), item) for label, item in items.items()]
    else:
        pairs = [(item if isinstance(item, str) else getattr(item, "__name__", what), item) for item in listed(items)]
    if not pairs or not all(label for label, _ in pairs):
        raise CompareError(f"Give at least one {what}, and no empty label.")
    (label, most), *_ = collections.Counter(label for label, _ in pairs).most_common()
    if most > 1:
        raise CompareError(f"Two {what}s are called {label!r}. Give each a label of its own.")
    return dict(pairs)


def _algorithm(algo: Any) -> Any:
    if callable(algo):
        return algo
    if not isinstance(algo, str) or algo not in ALGORITHMS:
        raise CompareError(f"Unknown algorithm {algo!r}. Choose from {', '.join(ALGORITHMS)}.")
    return pkgutil.resolve_name(ALGORITHMS[algo])
