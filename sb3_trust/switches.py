"""Settings of torch and SB3 that we change for the length of a block."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch as th


@contextlib.contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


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
