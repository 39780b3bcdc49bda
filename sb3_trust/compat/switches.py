"""Settings of torch and SB3 that we change for the length of a block."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch as th
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_covered: dict[tuple[int, str], list[Any]] = {}
"""For each setting in use, the values that the open blocks found."""


@contextlib.contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Blocks in several threads may end in any order: the last to end puts back what the first found."""
    key = id(owner), name
    with _lock:
        before = getattr(owner, name, value)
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
def same_noise(seed: int, device: th.device) -> Iterator[None]:
    """A layer that stays random in eval mode draws the same numbers again, so that two policies can be compared."""
    generators = [th.default_generator]
    if device.type == "cuda":
        generators.append(th.cuda.default_generators[device.index or 0])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


class _Threads:
    count = property(lambda _: th.get_num_threads(), lambda _, count: th.set_num_threads(count))


_THREADS = _Threads()


class _BlasThreads:
    @functools.cached_property
    def _libraries(self) -> list[Any]:
        return ThreadpoolController().select(user_api="blas").lib_controllers

    @property
    def counts(self) -> list[int]:
        return [library.num_threads for library in self._libraries]

    @counts.setter
    def counts(self, counts: list[int]) -> None:
        for library, count in zip(self._libraries, counts, strict=True):
            library.set_num_threads(count)


_BLAS = _BlasThreads()


def one_numpy_thread(wanted: bool) -> contextlib.AbstractContextManager[None]:
    return setting(_BLAS, "counts", [1] * len(_BLAS.counts)) if wanted else contextlib.nullcontext()


@contextlib.contextmanager
def one_thread(wanted: bool) -> Iterator[None]:
    """On small tensors more threads gain nothing, and on a busy machine they spend most of their time waiting."""
    in_torch = setting(_THREADS, "count", 1) if wanted and th.get_num_threads() > 1 else contextlib.nullcontext()
    with in_torch, one_numpy_thread(wanted):
        yield


@contextlib.contextmanager
def training_mode(policy: Any) -> Iterator[None]:
    """Training mode, of which nothing lasts but new values in the buffers and parameters that were there."""
    modules = [(module, dict(vars(module)), dict(module.named_buffers(recurse=False))) for module in policy.modules()]
    plain = [(x, x.clone()) for _, attributes, _ in modules for x in attributes.values() if th.is_tensor(x)]
    try:
        policy.set_training_mode(True)
        yield
    finally:
        policy.set_training_mode(False)
        for module, attributes, buffers in modules:
            now = dict(module.named_buffers(recurse=False))
            for name in buffers.keys() | now.keys():
                old, new = buffers.get(name), now.get(name)
                if new is not old:  # Replaced, instead of written into.
                    if old is not None and new is not None and new.shape == old.shape:
                        old.copy_(new)
                    setattr(module, name, old)
            vars(module).clear()
            vars(module).update(attributes)
        for tensor, value in plain:
            tensor.data = value
