"""From what the user asked for to a list of runs, each of which is known to start."""

import collections
import contextlib
import functools
import importlib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym

from sb3_trust.compare.fingerprint import describe, versions
from sb3_trust.compare.run import Run
from sb3_trust.extras import needs_extra

ALGORITHMS = {
    "npg": "sb3_trust:NPG",
    "trpo": "sb3_trust:TRPO",
    "kl_ppo": "sb3_trust:AdaptiveKLPPO",
    "ppo": "stable_baselines3:PPO",
    "a2c": "stable_baselines3:A2C",
    "contrib_trpo": "sb3_contrib:TRPO",
}


class CompareError(ValueError):
    """The comparison cannot start as it was asked for. Nothing has been trained."""


def count(name: str, value: Any, low: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not (value >= low and value % 1 == 0):  # type: ignore[operator]
        raise CompareError(f"{name} must be a whole number of at least {low}, not {value!r}.")
    return int(float(value))


def plan(envs: Any, algos: Any, algo_kwargs: Mapping[str, Any], seeds: Any, shared: dict[str, Any]) -> list[Run]:
    """``shared`` holds steps and eval_episodes, and the n_envs and normalize that an algorithm may override."""
    classes = {label: _algorithm(algo) for label, algo in _labelled("algorithm", algos).items()}
    if unknown := sorted(algo_kwargs.keys() - classes.keys()):
        raise CompareError(f"There are arguments for {unknown}, but the algorithms are {list(classes)}.")
    seeds = range(count("seeds", seeds)) if isinstance(seeds, numbers.Real) else seeds
    seeds = list(dict.fromkeys(count("A seed", seed, low=0) for seed in seeds))
    if not seeds or max(seeds) >= 2**31:
        raise CompareError("seeds must be a count, or a list of at least one seed below 2**31.")

    setups = []
    for env_label, env in _labelled("environment", envs).items():
        with _starting(f"Environment {env_label!r} cannot be made"):
            description, factory = describe(env), _factory(env)
        for label, cls in classes.items():
            kwargs = dict(algo_kwargs.get(label, {}))
            if reserved := sorted(kwargs.keys() & {"seed", "env"}):
                raise CompareError(f"{label}: the comparison sets {reserved} itself.")
            own = shared | {name: kwargs.pop(name) for name in ("n_envs", "normalize") if name in kwargs}
            own["n_envs"] = count("n_envs", own["n_envs"])
            if not isinstance(own["normalize"], bool):
                raise CompareError(f"normalize must be True or False, not {own['normalize']!r}.")
            settings = describe({"environment": description, "algorithm": cls, "arguments": kwargs, **own})
            header = {"env": env_label, "algo": label, "settings": settings, "versions": versions(cls, factory)}
            setups.append(Run(header, factory, cls, kwargs, seed=0, **own))
            with _starting(f"{label} cannot start on {env_label}"):
                setups[-1].build(seeded=False)[0].env.close()
    return [setup._replace(seed=seed) for seed in seeds for setup in setups]


@contextlib.contextmanager
def _starting(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CompareError(f"{what}: {type(error).__name__}: {error}") from error


def _labelled(what: str, items: Any) -> dict[str, Any]:
    if isinstance(items, Mapping):
        pairs = [(str(label), item) for label, item in items.items()]
    else:
        items = [items] if isinstance(items, str) or callable(items) else list(items)
        pairs = [(item if isinstance(item, str) else getattr(item, "__name__", what), item) for item in items]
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
    module, name = ALGORITHMS[algo].split(":")
    with needs_extra("contrib"):
        return getattr(importlib.import_module(module), name)


def _factory(env: Any) -> Any:
    """An id becomes its spec, which works in a process where the id was never registered."""
    if isinstance(env, gym.Env) or not (callable(env) or isinstance(env, str)):
        raise TypeError("give its id, or a function that makes it")
    made: Any = env() if callable(env) else gym.make(env)
    made.close()
    if not isinstance(made, gym.Env):
        raise TypeError(f"the factory must return one gymnasium.Env, not {type(made).__name__}")
    return env if callable(env) else functools.partial(gym.make, made.spec or env)
