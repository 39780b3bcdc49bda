"""DummyVecEnv deep-copies the infos at every step, which on HalfCheetah takes a third as long as the physics."""

import contextlib
import copy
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


@contextlib.contextmanager
def quick_infos(env: Any) -> Iterator[None]:
    """Within it, a DummyVecEnv makes the same copies, but takes a short cut for an info that holds only numbers."""
    if type(env) is not DummyVecEnv:
        yield
        return
    env.buf_infos = _Infos(env.buf_infos)
    try:
        yield
    finally:
        env.buf_infos = list(env.buf_infos)
