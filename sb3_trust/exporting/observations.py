"""What happens to an observation between the environment and the policy, in torch."""

import os
import pickle
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_trust.arguments import warn
from sb3_trust.compat.wrappers import transposed_images


class Entry(nn.Module):
    """One array of the observation: an image's channels are moved first, and then it is normalized."""

    centre: th.Tensor
    remainder: th.Tensor
    spread: th.Tensor

    def __init__(self, space: Any, channels_last: bool, normalizer: VecNormalize | None, key: str | None) -> None:
        super().__init__()
        self._channels_last, self._clip = channels_last, None
        self.shape = (*space.shape[1:], space.shape[0]) if channels_last else space.shape
        self.dtype = space.dtype
        statistics: Any = normalizer.obs_rms if normalizer is not None and normalizer.norm_obs else None
        statistics = statistics.get(key) if isinstance(statistics, dict) else statistics
        if normalizer is None or statistics is None:
            return
        if statistics.mean.shape != space.shape:
            raise ValueError(
                f"VecNormalize has statistics of shape {statistics.mean.shape}, but the policy reads {space.shape}. "
                "If a wrapper such as VecFrameStack lies between them, pass vec_normalize=False and normalize first."
            )
        # Two terms keep a mean that is large beside the spread exact in single precision.
        centre = statistics.mean.astype(np.result_type(space.dtype, np.float32))
        spread = np.sqrt(statistics.var + normalizer.epsilon)
        for name, value in {"centre": centre, "remainder": statistics.mean - centre, "spread": spread}.items():
            self.register_buffer(name, th.as_tensor(np.array(value, centre.dtype)))
        self._clip = float(normalizer.clip_obs)

    def forward(self, values: th.Tensor) -> th.Tensor:
        if self._channels_last:
            values = values.permute(0, 3, 1, 2)
        if self._clip is None:
            return values
        standard = (values.to(self.centre.dtype) - self.centre - self.remainder) / self.spread
        return standard.float().clamp(-self._clip, self._clip)


def entries(model: Any, vec_normalize: Any) -> dict[Any, Entry]:
    """By the keys of a Dict. Any other observation has the key None."""
    space, normalizer = model.observation_space, _normalizer(model, vec_normalize)
    parts: Any = space if isinstance(space, spaces.Dict) else {None: space}
    if normalizer is not None and isinstance(normalizer.observation_space, spaces.Dict) != (parts is space):
        raise ValueError(f"This VecNormalize is for {normalizer.observation_space}, but the policy reads {space}.")
    last = getattr(model, "_channels_last", None)
    last = transposed_images(model.get_env()) if last is None else last
    return {key: Entry(part, key in last, normalizer, key) for key, part in parts.items()}


def _normalizer(model: Any, given: Any) -> VecNormalize | None:
    if given is False:
        return None
    if given is True or given is None:
        own = model.get_vec_normalize_env()
        if own is None and model._last_original_obs is not None:
            warn(
                "The model was trained with VecNormalize, whose statistics are not in its zip, so the exported file "
                "expects normalized observations. Pass vec_normalize=<its .pkl file>, or False if that is intended."
            )
        return own
    if isinstance(given, str | os.PathLike):
        with open(given, "rb") as file:  # VecNormalize.load would need an environment.
            given = pickle.load(file)
    if not isinstance(given, VecNormalize):
        raise TypeError(f"`vec_normalize` must be a VecNormalize, its file, True or False, not {type(given).__name__}.")
    return given
