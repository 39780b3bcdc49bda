"""SB3's list of infos, with a dict made only for the environments that someone asks about."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


class Infos(Sequence[dict[str, Any]]):
    def __init__(self, count: int) -> None:
        self._count = count
        self.made: dict[int, dict[str, Any]] = {}
        """The dicts that exist, by environment. They are kept, since wrappers edit them."""

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[env] for env in range(self._count)[index]]
        if index not in self.made:
            index = range(self._count)[index]
            if index not in self.made:
                self.made[index] = self._make(index)
        return self.made[index]

    def __setitem__(self, index: int, info: dict[str, Any]) -> None:
        self.made[range(self._count)[index]] = info

    def copy(self) -> list[dict[str, Any]]:
        return list(self)

    def _make(self, env: int) -> dict[str, Any]:
        raise NotImplementedError

    def _column(self, key: str) -> np.ndarray:
        """A new array, as ``numbers`` gives it. Its entries for the dicts in ``made`` do not matter."""
        raise NotImplementedError


class BatchedInfos(Infos):
    """Of Gymnasium's info: a dict of arrays, in which ``_key`` says which environments have ``key``."""

    def __init__(self, info: Any, count: int) -> None:
        super().__init__(count)
        self._info = {}
        if isinstance(info, dict):
            self._info = _copied(info)  # The environment may write into its arrays again.
        else:
            self.made = {env: {"TimeLimit.truncated": False} | own for env, own in enumerate(info)}

    def _make(self, env: int) -> dict[str, Any]:
        return self._entries(self._info, env) | {"TimeLimit.truncated": False}

    def _entries(self, info: dict[Any, Any], env: int) -> dict[str, Any]:
        own = {}
        for key, value in info.items():
            is_mask, mask = isinstance(key, str) and key[:1] == "_" and key[1:] in info, info.get(f"_{key}")
            if is_mask or (mask is not None and not mask[env]):
                continue
            if isinstance(value, dict):
                own[key] = self._entries(value, env)
            else:
                shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
                own[key] = value[env] if tuple(shape[:1]) == (self._count,) else value
        return own

    def _column(self, key: str) -> np.ndarray:
        try:
            values = np.broadcast_to(np.asarray(self._info[key], float).ravel(), self._count)
        except KeyError, TypeError, ValueError:
            return np.full(self._count, math.nan)
        return np.where(self._info.get(f"_{key}", True), values, math.nan)


def ended_only(infos: Any, dones: np.ndarray) -> tuple[Any, np.ndarray]:
    """The infos and dones that SB3's statistics of episodes need. A list that a wrapper made is left whole."""
    if not isinstance(infos, Infos):
        return infos, dones
    ended = dones.nonzero()[0]
    return [infos[env] for env in ended.tolist()], dones[ended]


def numbers(infos: Sequence[dict[str, Any]], key: str) -> np.ndarray:
    """``info[key]`` of each environment. It is NaN where it is missing, or is not one number."""
    if not isinstance(infos, Infos):
        return np.array([_number(info, key) for info in infos])
    values = infos._column(key)
    for env, info in infos.made.items():
        values[env] = _number(info, key)
    return values


def _number(info: dict[str, Any], key: str) -> float:
    try:
        return float(np.asarray(info[key]).item())
    except KeyError, TypeError, ValueError:
        return math.nan


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray | list) else value
