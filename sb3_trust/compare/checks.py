"""The error for a request that cannot start, and the checks that several modules share."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import Any


class CompareError(ValueError):
    """The comparison cannot start as it was asked for. Nothing has been trained."""


def count(name: str, value: Any, low: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not (value >= low and value % 1 == 0):  # type: ignore[operator]
        raise CompareError(f"{name} must be a whole number of at least {low}, not {value!r}.")
    return int(float(value))


def listed(items: Any) -> list[Any]:
    """Where several things may be given, one thing stands for a list of it."""
    return [items] if isinstance(items, str) or callable(items) or not isinstance(items, Iterable) else list(items)


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn any error of the user's code into a CompareError that starts with ``what``."""
    try:
        yield
    except Exception as error:
        raise CompareError(f"{what}: {type(error).__name__}: {error}") from error
