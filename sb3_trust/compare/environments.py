"""From an id or a factory, with its arguments and wrappers, to a function that makes the environment anywhere."""

import dataclasses
import functools
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator, parse_env_id


def resolve(env: Any, kwargs: Mapping[str, Any], wrappers: list[Any], flatten: bool) -> functools.partial[gym.Env]:
    """The result can be sent to a process in which the id was never registered."""
    module = ""
    if isinstance(env, str):
        module, _, name = env.rpartition(":")
        env = functools.partial(gym.make, _spec(module, name))
    elif isinstance(env, gym.Env) or not callable(env):
        raise TypeError("give its id, or a function that makes it")
    steps = [_wrapper(entry) for entry in wrappers]
    return functools.partial(_make, module, env, dict(kwargs), steps, flatten)


def _spec(module: str, name: str) -> gym.envs.registration.EnvSpec:
    if module:
        importlib.import_module(module)
    if name not in gym.registry:
        # MinAtar and others declare a function that registers their namespace. Gymnasium 1 no longer calls it.
        for plugin in metadata.entry_points(group="gymnasium.envs", name=parse_env_id(name)[0] or ""):
            plugin.load()()
    if name not in gym.registry:
        with gym.make(name) as env:  # This finds the latest version of an id without one, or says what is wrong.
            name = env.unwrapped.spec.id  # type: ignore[union-attr]
    # The registered spec, not that of a made environment, which also lists the wrappers that its entry point added.
    spec = gym.spec(name)
    if isinstance(spec.entry_point, str):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _wrapper(entry: Any) -> Callable[[gym.Env], gym.Env]:
    """A callable or a name, alone or paired with its arguments. A name without a module is one of Gymnasium's."""
    wrapper, kwargs = entry if isinstance(entry, tuple | list) else (entry, {})
    if isinstance(wrapper, str):
        wrapper = pkgutil.resolve_name(wrapper if {".", ":"} & set(wrapper) else f"gymnasium.wrappers:{wrapper}")
    return functools.partial(wrapper, **kwargs)


def _make(module: str, base: Any, kwargs: dict[str, Any], wrappers: list[Any], flatten: bool) -> gym.Env:
    if module:
        importlib.import_module(module)
    env = base(**kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    if not isinstance(env, gym.Env):
        raise TypeError(f"a factory or wrapper must return one gymnasium.Env, not {type(env).__name__}")
    return _flattened(env) if flatten else env


def _flattened(env: gym.Env) -> gym.Env:
    space = env.observation_space
    if isinstance(space, spaces.Dict):
        known = tuple(kind for kind in spaces.flatten_space.registry if kind is not object)
        if left_out := [key for key, part in space.items() if not isinstance(part, known)]:
            warnings.warn(f"Flattening leaves out {left_out}, which Gymnasium cannot turn into numbers.", stacklevel=1)
            env = gym.wrappers.FilterObservation(env, [key for key in space if key not in left_out])
    return gym.wrappers.FlattenObservation(env)
