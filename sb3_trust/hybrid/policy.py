"""Lets any actor-critic policy class act in a hybrid space.

A zip names only the class that was adapted. But a pickled policy, such as a ``reference_policy``, names this folder's
modules, so they must keep their names.
"""

import functools
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_trust.hybrid.distribution import HybridDistribution
from sb3_trust.hybrid.layout import ActionLayout, only


class HybridPolicy(BasePolicy):
    """``predict`` returns actions in the space's own form. All else works in flat rows, as ``action_space`` says."""

    adapted_class: type

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        self.action_layout = layout = ActionLayout(action_space)
        self._mixed = bool(layout.sizes and layout.n_continuous)
        flat = built_for = layout.flat_space()
        if self._mixed:  # SB3 builds a last layer of the right width, with no log_std, for this many options.
            built_for = spaces.MultiDiscrete([*layout.sizes, layout.n_continuous])
            self._first_log_std = kwargs.pop("log_std_init", 0.0)  # Maskable policies do not take it.
        super().__init__(observation_space, built_for, *args, **kwargs)
        if self._mixed:
            self.action_space, self.log_std_init = flat, self._first_log_std
            self.action_dist = HybridDistribution(self, layout.sizes, layout.n_continuous)

    def _build(self, lr_schedule: Schedule) -> None:
        if self._mixed:  # Before the optimizer is made.
            self.log_std = th.nn.Parameter(th.full((self.action_layout.n_continuous,), float(self._first_log_std)))
        super()._build(lr_schedule)  # type: ignore[misc]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"action_space": self.action_layout.space}

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        rows, state = super().predict(observation, *args, **kwargs)
        return self.action_layout.each(rows) if rows.ndim > 1 else only(self.action_layout.each(rows[None])), state

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty, (self.adapted_class,), self.__getstate__()


@functools.cache
def hybrid_class(policy_class: type) -> type:
    if issubclass(policy_class, HybridPolicy):
        return policy_class
    return type(f"Hybrid{policy_class.__name__}", (HybridPolicy, policy_class), {"adapted_class": policy_class})


def _empty(policy_class: type) -> Any:
    return object.__new__(hybrid_class(policy_class))
