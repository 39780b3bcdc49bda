"""The message for a missing optional dependency."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This needs the '{extra}' extra: in a checkout of sb3_trust, run pip install '.[{extra}]'",
            name=error.name,
        ) from error
