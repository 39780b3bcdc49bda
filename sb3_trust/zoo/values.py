"""Reads a Zoo entry's values as its author meant them. YAML takes ``1e-3`` and ``None`` for text."""

import contextlib
from typing import Any, get_args

from rl_zoo3.utils import linear_schedule

from sb3_trust.arguments import arguments

_WORDS = {"none": None, "null": None, "true": True, "false": False}
_COUNTS = ("n_timesteps", "n_envs", "frame_stack")
_ZOO_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")


def typed(entry: dict[str, Any], cls: type) -> dict[str, Any]:
    """Text becomes the number or constant that it spells. A null is left out, unless None differs from the default."""
    declared, result = arguments(cls), {}
    for name, value in entry.items():
        if isinstance(value, str) or name in (*declared, "normalize"):  # env_kwargs and the like stay as they are.
            value = _scalars(value)
        if value is None:
            argument = declared.get(name)
            if argument is None or argument.default is None or type(None) not in get_args(argument.type):
                continue
        if name in _COUNTS:
            if isinstance(value, bool) or not isinstance(value, int | float) or not (value >= 1 and value % 1 == 0):
                raise ValueError(f"`{name}` must be a whole number of at least 1, not {value!r}.")
            value = int(value)
        result[name] = value
    return result


def with_schedules(entry: dict[str, Any], cls: type) -> dict[str, Any]:
    """``lin_0.02`` falls from 0.02 to 0, for any argument that takes a schedule."""
    result = dict(entry)
    for name in entry.keys() & arguments(cls).keys():
        if not isinstance(text := entry[name], str) or not (text.startswith("lin_") or name in _ZOO_SCHEDULES):
            continue
        start = _scalars(text.removeprefix("lin_"))
        if not isinstance(start, int | float):  # The Zoo would read any word, as in const_0.001, as lin.
            raise ValueError(f"`{name}` must be a number, or a linear schedule such as lin_0.02, not {text!r}.")
        if name not in _ZOO_SCHEDULES:  # The Zoo makes those itself, and refuses one that is already made.
            result[name] = linear_schedule(start)
    return result


def _scalars(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_scalars(item) for item in value]
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with contextlib.suppress(ValueError):  # Other text is left for the algorithm, which names what is wrong.
            return number(value)
    return _WORDS.get(value.strip().lower(), value)
