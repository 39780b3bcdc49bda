"""The class of a policy's rollout buffer. sb3-contrib's hold masks only for discrete actions, and without memory."""

import functools
import importlib
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_trust.arguments import ArgumentError
from sb3_trust.compat.kinds import kind_of
from sb3_trust.compat.stock import inherits, is_stock
from sb3_trust.hybrid.layout import layout_of


def stock_buffer(policy: Any) -> Any:
    """The class of SB3's or sb3-contrib's that suits the policy best. It is the one that a zip names."""
    kind, package, prefix = kind_of(type(policy)), "stable_baselines3.common", ""
    if kind.recurrent:
        package, prefix = "sb3_contrib.common.recurrent", "Recurrent"
    elif kind.masked and not isinstance(policy.action_space, spaces.Box):
        package, prefix = "sb3_contrib.common.maskable", "Maskable"
    name = f"{prefix}{'Dict' if isinstance(policy.observation_space, spaces.Dict) else ''}RolloutBuffer"
    return getattr(importlib.import_module(f"{package}.buffers"), name)


def buffer_class(policy: Any, given: Any = None) -> Any:
    """``given``, or the stock class, with room for masks if the policy has them and the class does not."""
    stock = stock_buffer(policy)
    cls = given or stock
    if stock.__module__.startswith("sb3_contrib") and not any(x.__module__ == stock.__module__ for x in cls.__mro__):
        raise ArgumentError(f"`rollout_buffer_class` must be a {stock.__name__} for this policy.")
    if not kind_of(type(policy)).masked or stock.__name__.startswith("Maskable"):
        return cls
    maskable = inherits(cls, "MaskableRolloutBuffer") or inherits(cls, "MaskableDictRolloutBuffer")
    if maskable or not is_stock(cls, "get", "_get_samples"):
        raise ArgumentError(f"`rollout_buffer_class` must be a {stock.__name__} that keeps its get() for this policy.")
    return _with_masks(cls, sum(layout_of(policy).sizes))


class _Masks:
    """Keeps the masks as sb3-contrib's MaskableRolloutBuffer does."""

    mask_dims: int
    _made_of: tuple[type, int]

    def reset(self: Any) -> None:
        self._masks = np.ones((self.buffer_size, self.n_envs, self.mask_dims), np.float32)
        super().reset()  # type: ignore[misc]

    @property
    def action_masks(self: Any) -> np.ndarray:
        """``get`` flattens the other arrays, and these follow."""
        return self.swap_and_flatten(self._masks) if self.generator_ready else self._masks

    def add(self: Any, *args: Any, action_masks: np.ndarray | None = None, **kwargs: Any) -> None:
        if action_masks is not None:
            self._masks[self.pos] = action_masks
        super().add(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty, self._made_of, vars(self)


@functools.cache
def _with_masks(cls: type, width: int) -> type:
    return type(f"Maskable{cls.__name__}", (_Masks, cls), {"mask_dims": width, "_made_of": (cls, width)})


def _empty(cls: type, width: int) -> Any:
    return object.__new__(_with_masks(cls, width))
