"""Errors for NaN and infinity that say which value, and where."""

import math
from typing import Any

import numpy as np


def all_finite(values: Any) -> bool:
    """Whether an array, or every array of a dict, is finite. Cheap enough to call at every step."""
    if type(values) is not np.ndarray:
        return all(map(all_finite, values.values())) if isinstance(values, dict) else all_finite(np.asarray(values))
    # A Python sum beats NumPy's call overhead on a few values. It can overflow, so a failure is checked properly.
    if values.dtype.kind != "f" or (values.size <= 32 and math.isfinite(sum(values.ravel().tolist()))):
        return True
    return math.isfinite(values.min()) and math.isfinite(values.max())


def require_finite(name: str, values: Any, step: int | None = None, env: int | None = None) -> None:
    """Raise a ValueError at the first bad entry of ``values``, whose leading axes are (step, env) unless given."""
    if isinstance(values, dict):
        for key, array in values.items():
            require_finite(f"{name} {key!r}", array, step, env)
    elif not all_finite(values):
        first = np.argwhere(~np.isfinite(values))[0].tolist()
        value = np.asarray(values)[tuple(first)]
        step = first.pop(0) if step is None else step
        env = first.pop(0) if env is None else env
        raise ValueError(
            f"Non-finite {name} ({value}{f' at index {first}' if first else ''}) at step {step} of the rollout, "
            f"in environment {env}. The weights and the optimizer are unchanged."
        )
