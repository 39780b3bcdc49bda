"""The defaults that depend on the action space."""

from typing import NamedTuple

from gymnasium import spaces


class Tuning(NamedTuple):
    target_kl: float
    """The first update's radius."""
    cg_damping: float
    momentum: float
    actor_headroom: float
    """How many times wider than in the first rollout the initial weights expect a feature to become."""
    critic_headroom: float
    gamma: float = 0.995
    gae_lambda: float = 0.96


def tuning(action_space: spaces.Space) -> Tuning:
    """The more action dimensions, the noisier the gradient, and the smoother the steps and shorter the horizon."""
    if not isinstance(action_space, spaces.Box):
        return Tuning(
            target_kl=0.015, cg_damping=0.1, momentum=0.55, actor_headroom=3.5, critic_headroom=1.0, gae_lambda=0.98
        )
    dimensions = spaces.flatdim(action_space)
    if dimensions == 1:
        return Tuning(target_kl=0.03, cg_damping=0.1, momentum=0.4, actor_headroom=1.5, critic_headroom=1.0)
    if dimensions <= 3:
        return Tuning(target_kl=0.025, cg_damping=0.3, momentum=0.4, actor_headroom=3.5, critic_headroom=3.0)
    many = Tuning(target_kl=0.025, cg_damping=0.5, momentum=0.55, actor_headroom=3.5, critic_headroom=3.0)
    return many if dimensions <= 6 else many._replace(gamma=0.99, gae_lambda=0.92)
