"""The actor's outputs as it acted. Behind an extractor, computing them again would take a seventh of the time."""

import zlib
from typing import Any

import numpy as np
import torch as th

from sb3_trust.networks.network import KEPT_BYTES
from sb3_trust.networks.parameters import Checkpoint, state_tensors
from sb3_trust.rollout.data import leaves


class Acted:
    """A row for each step and environment, with the weights and a checksum of the observations that gave them."""

    def __init__(self, policy: Any, rows: int) -> None:
        self._weights, self._rows, self._filled = Checkpoint(state_tensors(policy)), rows, 0
        self._outputs: th.Tensor | None = None
        self._checksums: dict[Any, int] = {}

    def add(self, observations: Any, outputs: th.Tensor) -> None:
        if not self._filled and outputs[0].nbytes * self._rows <= KEPT_BYTES:
            self._outputs = outputs.new_empty(self._rows, outputs.shape[1])
        self._filled += len(outputs)
        if self._outputs is not None and self._filled <= self._rows:
            self._outputs[self._filled - len(outputs) : self._filled] = outputs
            self._checksums = _checksums(observations, self._checksums)

    def outputs(self, observations: Any) -> th.Tensor | None:
        """None unless these are the observations that the actor saw, in the same order, and no weight has changed."""
        whole = self._outputs is not None and self._filled == self._rows == len(leaves(observations)[0])
        current = whole and _checksums(observations, {}) == self._checksums and not self._weights.displacement()
        return self._outputs if current else None


def _checksums(observations: Any, earlier: dict[Any, int]) -> dict[Any, int]:
    parts = observations if isinstance(observations, dict) else {None: observations}
    return {key: zlib.crc32(np.ascontiguousarray(part), earlier.get(key, 0)) for key, part in parts.items()}
