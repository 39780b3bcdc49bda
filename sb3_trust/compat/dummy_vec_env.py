"""DummyVecEnv deep-copies infos and observations at every step, which can take half as long as the physics."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

_IMMUTABLE = frozenset([bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64])


class _Infos(list[Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return [
            info.copy()
            if type(info) is dict and _IMMUTABLE.issuperset(map(type, info.values()))
            else copy.deepcopy(info, memo)
            for info in self
        ]


class _Observations(OrderedDict[Any, np.ndarray]):
    def __deepcopy__(self, memo: dict[int, Any]) -> OrderedDict[Any, np.ndarray]:
        copies: OrderedDict[Any, np.ndarray] = OrderedDict()
        for key, array in self.items():
            copies[key] = array.copy()
        return copies


@contextlib.contextmanager
def quick_copies(env: Any) -> Iterator[None]:
    """Within it, a DummyVecEnv makes the same copies, but takes a short cut for those that hold only numbers."""
    if type(env) is not DummyVecEnv:
        yield
        return
    env.buf_infos, env.buf_obs = _Infos(env.buf_infos), _Observations(env.buf_obs)
    try:
        yield
    finally:
        env.buf_infos, env.buf_obs = list(env.buf_infos), OrderedDict(env.buf_obs)
