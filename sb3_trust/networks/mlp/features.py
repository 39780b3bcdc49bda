"""From observations to features in NumPy: SB3's preprocessing and flattening, or a call to the policy's extractor."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs

from sb3_trust.rollout.data import map_observations

Encoder = Callable[[Any], np.ndarray]
"""From a batch of observations to a float32 matrix."""


def encoder(space: spaces.Space, normalize_images: bool, keys: list[str]) -> Encoder:
    """``keys`` is the order in which a Dict's entries are joined."""
    if isinstance(space, spaces.Dict):
        parts = [(key, encoder(space[key], normalize_images, [])) for key in keys]
        return lambda batch: np.concatenate([part(batch[key]) for key, part in parts], axis=1)
    if isinstance(space, spaces.Discrete):
        return _one_hot(np.array([space.n], np.int64))
    if isinstance(space, spaces.MultiDiscrete):
        return _one_hot(space.nvec.astype(np.int64))
    if normalize_images and is_image_space(space):
        return lambda batch: _flatten(batch) / np.float32(255)
    return _flatten


def extracting(policy: Any, extractor: th.nn.Module) -> Encoder:
    def extract(batch: Any) -> np.ndarray:
        tensors = map_observations(lambda array: th.from_numpy(np.array(array)), batch)  # It may edit its input.
        with th.no_grad():
            return extractor(preprocess_obs(tensors, policy.observation_space, policy.normalize_images)).numpy()

    return extract


def _flatten(batch: np.ndarray) -> np.ndarray:
    return (batch if batch.ndim == 2 else batch.reshape(len(batch), -1)).astype(np.float32, copy=False)


def _one_hot(sizes: np.ndarray) -> Encoder:
    offsets, width, limits = sizes.cumsum() - sizes, int(sizes.sum()), sizes.astype(np.uint64)

    def encode(batch: np.ndarray) -> np.ndarray:
        indices = batch.reshape(len(batch), -1).astype(np.int64, copy=False)
        # Unsigned, a negative index is too large.
        if np.count_nonzero(indices.view(np.uint64) >= limits):
            raise ValueError(f"An observation is outside its discrete space of sizes {sizes.tolist()}: {batch}")
        features = np.zeros((len(batch), width), np.float32)
        features[np.arange(len(batch))[:, None], indices + offsets] = 1
        return features

    return encode
