"""Describes settings as JSON, so that equal ones match in any process and different ones do not."""

import functools
import hashlib
import inspect
import math
import os
import re
import types
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th

_SCALAR = (type(None), bool, int, float, str, np.generic)


class Hasher(cloudpickle.Pickler):
    """Hashes what cloudpickle would send to a worker, less whatever differs from one process to the next.

    Lambdas, and whatever a script defines, are sent whole, with the values that they read. Anything importable is
    sent by name, and its module is noted in ``modules``.
    """

    def __init__(self, value: Any) -> None:
        self._hash = hashlib.sha256()
        self.modules: set[str] = set()
        self.has_code = False
        super().__init__(types.SimpleNamespace(write=self._hash.update), protocol=4)
        self.dump(value)
        self.digest = self._hash.hexdigest()[:12]

    def persistent_id(self, value: Any) -> Any:
        """What stands in for ``value``. None is the value itself."""
        if isinstance(value, str):  # Pickle would also record which equal strings are one object.
            self._hash.update(ascii(value).encode())
            return 0
        if isinstance(value, types.CodeType):  # Without its file and line numbers.
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, set | frozenset):  # Their order differs between processes.
            return sorted(re.sub(r" at 0x\w+", "", repr(item)) for item in value)
        if isinstance(value, th.Tensor):
            return [value.detach().cpu().double().numpy()]
        if isinstance(value, np.random.Generator | np.random.RandomState):
            return 1
        if isinstance(value, gym.Space):  # A space gains a generator when it is first sampled.
            return [type(value), {name: item for name, item in vars(value).items() if name != "_np_random"}]
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not isinstance(value, type | types.FunctionType):
            return reduced
        if reduced is NotImplemented or value.__module__ == "builtins":
            self.modules |= {item.__module__ for item in getattr(value, "__mro__", [value])}
            return reduced
        self.has_code = True
        if isinstance(value, types.FunctionType):  # cloudpickle's state holds its defaults, closure and globals.
            return dict, (), (value.__code__, reduced[2])
        members = {
            name: item
            for name, item in sorted(vars(value).items())
            # The function that gives the annotations holds the whole class, with its line number.
            if (inspect.isfunction(item) and "__annotate" not in name) or not name.startswith(("__", "_abc_"))
        }
        return dict, (), (value.__name__, value.__bases__, members)


def describe(value: Any) -> Any:
    """Plain data stays readable. Code goes by its name, and anything else by its class, with a digest after a #."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str | float):
        return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
    if isinstance(value, dict):
        return {str(key): describe(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=str)
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return describe([value.__func__, value.__self__])
    if isinstance(value, os.PathLike | th.device | th.dtype):
        return repr(value)
    hasher = Hasher(value)
    if isinstance(value, type | types.FunctionType):
        return _name(value) + f"#{hasher.digest}" * hasher.has_code
    if isinstance(value, np.ndarray | th.Tensor):
        return f"array#{hasher.digest}"
    fields = getattr(value, "__dict__", None)
    if fields and all(isinstance(item, _SCALAR) for item in fields.values()):  # Such as SB3's schedules.
        return {"class": describe(type(value)), **describe(fields)}
    return f"{_name(type(value))}#{hasher.digest}"


def without_digests(description: Any) -> Any:
    if isinstance(description, dict):
        return {key: without_digests(item) for key, item in description.items()}
    if isinstance(description, list):
        return [without_digests(item) for item in description]
    return re.sub(r"#[0-9a-f]{12}$", "", description) if isinstance(description, str) else description


def _name(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"
