"""Actions and action masks, on their way between the policy and the environment."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces


def env_actions(policy: Any) -> Callable[[np.ndarray], np.ndarray]:
    """The function that brings the policy's actions within the action space."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return lambda actions: actions
    if policy.squash_output:
        return policy.unscale_action
    low, high = space.low[None], space.high[None]
    return lambda actions: np.minimum(np.maximum(actions, low), high)


class MaskChecker:
    """Turns masks into a boolean matrix, a row for each environment, or says what is wrong with them."""

    def __init__(self, space: Any) -> None:
        if isinstance(space, spaces.MultiBinary):
            sizes = np.full(space.shape, 2)
        else:
            sizes = np.atleast_1d(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        self._starts, self._width = sizes.cumsum() - sizes, int(sizes.sum())

    def __call__(self, masks: Any, where: str, count: int | None = None) -> np.ndarray:
        masks = np.array(masks, dtype=bool)
        if masks.size != (count or max(masks.size // self._width, 1)) * self._width:
            raise ValueError(
                f"An action mask must have {self._width} entries for each environment, but {where} "
                f"the masks have shape {masks.shape}."
            )
        masks = masks.reshape(-1, self._width)
        legal = np.logical_or.reduceat(masks, self._starts, axis=1)
        if np.count_nonzero(legal) < legal.size:
            env, dimension = np.argwhere(~legal)[0]
            choice = f" for action dimension {dimension}" if len(self._starts) > 1 else ""
            raise ValueError(f"The action mask leaves no legal action{choice} {where}, in environment {env}.")
        return masks
