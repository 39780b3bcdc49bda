"""Settings of torch and SB3 that we change for the length of a block."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch as th

_lock = threading.Lock()
_covered: dict[tuple[int, str], list[Any]] = {}
"""For each setting in use, the values that the open blocks found."""


@contextlib.contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Blocks in several threads may end in any order: the last to end puts back what the first found."""
    key = id(owner), name
    with _lock:
        before = getattr(owner, name)
        setattr(owner, name, value)
        _covered.setdefault(key, []).append(before)
    try:
        yield
    finally:
        with _lock:
            setattr(owner, name, _covered[key].pop())
            if not _covered[key]:
                del _covered[key]


def unvalidated() -> contextlib.AbstractContextManager[None]:
    """Without torch's checks of distributions: they are slow, and raise on a trial step that we would just reject."""
    return setting(th.distributions.Distribution, "_validate_args", False)


def without_onednn() -> contextlib.AbstractContextManager[None]:
    """oneDNN's LSTM repacks its weights at every call, and has a slow second derivative."""
    return setting(th.backends.mkldnn, "enabled", False)


@contextlib.contextmanager
def same_noise(seed: int) -> Iterator[None]:
    """A layer that stays random in eval mode draws the same numbers again, so that two policies can be compared."""
    state = th.get_rng_state()
    th.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        th.set_rng_state(state)
