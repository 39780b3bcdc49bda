"""Actions on their way from the policy to the environment."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces


def env_actions(policy: Any, joined: bool = False) -> Callable[[np.ndarray], Any]:
    """The function that brings the policy's actions within the action space, and into its form.

    :param joined: Whether a batch of Dict or Tuple actions is one nest of arrays, instead of a list of nests.
    """
    if layout := getattr(policy, "action_layout", None):
        return layout.batched if joined else layout.each
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return lambda actions: actions
    if policy.squash_output:
        return policy.unscale_action
    low, high = space.low[None], space.high[None]
    return lambda actions: np.minimum(np.maximum(actions, low), high)
