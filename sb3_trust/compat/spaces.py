"""Spaces that SB3 accepts but its policies get wrong. They are refused, with a way out."""

import numpy as np
from gymnasium import spaces

ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    if isinstance(action_space, spaces.Box) and not np.issubdtype(action_space.dtype, np.floating):
        raise ValueError(
            f"The action space {action_space} holds integers, which a Gaussian policy cannot score. Present it as "
            "MultiDiscrete, or as a Box of floats that you round, with the wrapper gymnasium.wrappers.TransformAction."
        )
    observations = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
    for role, space in [("action", action_space), *(("observation", space) for space in observations)]:
        wrapper = f"the wrapper gymnasium.wrappers.Transform{role.title()}"
        if np.any(getattr(space, "start", 0)):
            raise ValueError(
                f"The {role} space {space} must have start=0, as SB3's policies assume. Shift it with {wrapper}."
            )
        if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1:
            raise ValueError(
                f"The MultiDiscrete {role} space must be 1-D, not of shape {space.shape}. Flatten it with {wrapper}."
            )
