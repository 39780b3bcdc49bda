"""What the extractor gave as the policy acted. While its weights stay put, it need not be run again."""

import zlib
from typing import Any

import numpy as np
import torch as th

from sb3_trust.networks.mlp.network import MlpNetwork
from sb3_trust.networks.mlp.view import Mlp
from sb3_trust.networks.network import KEPT_BYTES
from sb3_trust.networks.parameters import Checkpoint, state_tensors
from sb3_trust.rollout.data import Rollout


class Acted:
    """The actor's features for each step and environment, with a checksum of the observations that gave them."""

    def __init__(self, mlp: Mlp, rows: int) -> None:
        self._mlp, self._rows, self._filled = mlp, rows, 0
        self._weights = Checkpoint(state_tensors(mlp.policy.pi_features_extractor))
        self._features: np.ndarray | None = None
        self._checksums: dict[Any, int] = {}

    def add(self, observations: Any, features: np.ndarray) -> None:
        if not self._filled and features[0].nbytes * self._rows <= KEPT_BYTES:
            self._features = np.empty((self._rows, *features.shape[1:]), features.dtype)
        self._filled += len(features)
        if self._features is not None and self._filled <= self._rows:
            self._features[self._filled - len(features) : self._filled] = features
            self._checksums = _checksums(observations, self._checksums)

    def network(self, policy: Any, rollout: Rollout) -> MlpNetwork | None:
        """The rest of the policy, on these features. None unless the extractor would give them for this rollout."""
        if self._features is None or not (self._filled == self._rows == rollout.size) or rollout.first:
            return None
        if not self._mlp.structure.describes(policy) or self._weights.displacement():
            return None
        if _checksums(rollout.observations, {}) != self._checksums:
            return None
        # A layer may be random in eval mode, mix a batch's rows, or read a setting that a callback has changed.
        probe = rollout.probe(4)
        then = self._features[probe.inputs]
        if not np.abs(self._mlp.features(probe.arrays()) - then).max() <= 1e-5 * np.abs(then).max():
            return None
        return MlpNetwork(self._mlp, th.from_numpy(self._features))


def _checksums(observations: Any, earlier: dict[Any, int]) -> dict[Any, int]:
    parts = observations if isinstance(observations, dict) else {None: observations}
    return {key: zlib.crc32(np.ascontiguousarray(part).data, earlier.get(key, 0)) for key, part in parts.items()}
