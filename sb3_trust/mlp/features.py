"""SB3's preprocessing and flattening of observations, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

Encoder = Callable[[Any], np.ndarray]
"""From a batch of observations to a float32 matrix."""


def encoder(space: spaces.Space, normalize_images: bool, keys: list[str]) -> Encoder:
    """``keys`` is the order in which a Dict's entries are joined."""
    if isinstance(space, spaces.Dict):
        parts = [(key, encoder(space[key], normalize_images, [])) for key in keys]
        return lambda batch: np.concatenate([part(batch[key]) for key, part in parts], axis=1)
    if isinstance(space, spaces.Discrete):
        return _one_hot(np.array([space.n]))
    if isinstance(space, spaces.MultiDiscrete):
        return _one_hot(space.nvec.astype(np.int64))
    if normalize_images and is_image_space(space):
        return lambda batch: _flatten(batch) / np.float32(255)
    return _flatten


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
