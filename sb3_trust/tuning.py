"""The defaults that depend on the action space."""

from typing import NamedTuple

from gymnasium import spaces


class Tuning(NamedTuple):
    target_kl: float
    """The first update's radius."""
    cg_damping: float
    momentum: float
    headroom: float
    """How many times wider than in the first rollout the actor's initial weights expect a feature to become."""


def tuning(action_space: spaces.Space) -> Tuning:
    """The more action dimensions, the noisier the gradient, and the smoother the policy and its steps should be."""
    if not isinstance(action_space, spaces.Box):
        return Tuning(target_kl=0.015, cg_damping=0.1, momentum=0.55, headroom=3.5)
    few = {1: Tuning(0.03, 0.1, 0.45, 1.5), 2: Tuning(0.03, 0.3, 0.5, 3.0)}
    return few.get(spaces.flatdim(action_space), Tuning(0.025, 0.5, 0.55, 3.5))
