"""Spaces that SB3 accepts but its policies get wrong. They are refused, with a way out."""

import numpy as np
from gymnasium import spaces

from sb3_trust.hybrid.layout import LEAVES, NESTED, leaves

ACTION_SPACES = (*LEAVES, *NESTED)


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    _check_actions(action_space)
    wrapper = "the wrapper gymnasium.wrappers.TransformObservation"
    for _, space in leaves(observation_space):
        if np.any(getattr(space, "start", 0)):
            raise ValueError(
                f"The observation space {space} must have start=0, as SB3's policies assume. Shift it with {wrapper}."
            )
        if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1:
            raise ValueError(
                f"The MultiDiscrete observation space must be 1-D, not of shape {space.shape}. "
                f"Flatten it with {wrapper}."
            )


def _check_actions(action_space: spaces.Space) -> None:
    wrapper = "the wrapper gymnasium.wrappers.TransformAction"
    parts = list(leaves(action_space))
    for path, space in parts:
        name = f"The action space {space}" + (f" at {''.join(f'[{key!r}]' for key in path)}" if path else "")
        if not isinstance(space, LEAVES):
            raise ValueError(f"{name} is no Box, Discrete, MultiDiscrete or MultiBinary. Convert it with {wrapper}.")
        if isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating):
            raise ValueError(
                f"{name} holds integers, which a Gaussian policy cannot score. Present it as "
                f"MultiDiscrete, or as a Box of floats that you round, with {wrapper}."
            )
    if not any(spaces.flatdim(space) for _, space in parts):
        raise ValueError(f"The action space {action_space} is empty.")
