"""Describes settings so that equal ones match in any process, and different ones do not."""

import functools
import hashlib
import inspect
import math
import sys
import types
from importlib import metadata
from typing import Any

import numpy as np
import torch as th

_VERSIONED = {"sb3_trust", "stable_baselines3", "sb3_contrib", "torch", "gymnasium", "numpy", "builtins"}


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def versions(algorithm: Any, factory: Any) -> dict[str, str]:
    """Of the packages that decide a run's result."""
    packages = {"stable_baselines3", "torch", "gymnasium", "numpy"}
    packages |= {base.__module__.split(".")[0] for base in getattr(algorithm, "__mro__", ())} & (
        _VERSIONED - {"builtins"}
    )
    if "gymnasium.envs.mujoco" in repr(factory):
        packages.add("mujoco")
    return {package: metadata.version(package) for package in sorted(packages)}


def describe(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """JSON for ``value``. Users' functions and classes go by their code, and by the values that it reads."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str | float):
        return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
    if id(value) in parents:
        return "..."
    inner = functools.partial(describe, parents=(*parents, id(value)))
    if isinstance(value, dict):
        return {str(key): inner(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if isinstance(value, np.ndarray | th.Tensor):
        return f"array#{digest(value.tolist())}"
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, types.CodeType):
        return digest([value.co_code, value.co_names, inner(value.co_consts)])
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, type | types.FunctionType):
        return _describe_code(value, inner)
    if hasattr(value, "__dict__"):
        # A Gymnasium space gains a generator when it is first sampled, as SB3's CNN does.
        return {"class": inner(type(value)), **inner(vars(value) | {"_np_random": None})}
    return repr(value).split(" at 0x")[0]


def _describe_code(value: Any, inner: Any) -> str:
    name, package = f"{value.__module__}.{value.__qualname__}", str(value.__module__).split(".")[0]
    library = package in _VERSIONED or (package in sys.stdlib_module_names and package != "abc")  # abc: from type().
    if library and not getattr(value, "__closure__", None):
        return name
    if isinstance(value, type):
        members = {
            key: item for key, item in vars(value).items() if inspect.isfunction(item) or not key.startswith("_")
        }
        return f"{name}#{digest(inner([value.__bases__, members]))}"
    cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
    read = {key: value.__globals__[key] for key in _names(value.__code__) & value.__globals__.keys() if not library}
    return f"{name}#{digest(inner([value.__code__, value.__defaults__, value.__kwdefaults__, cells, read]))}"


def _names(code: types.CodeType) -> set[str]:
    """The global and attribute names in a function, and in those nested inside it."""
    return set(code.co_names).union(*(_names(nested) for nested in code.co_consts if inspect.iscode(nested)))
