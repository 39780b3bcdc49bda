"""Features that were nearly still, and have begun to move.

Steps in standard coordinates gave such a feature weights in proportion to 1 / scale. At its new size it saturates the
layer, where no gradient could shrink them again.
"""

import numpy as np
import torch as th

from sb3_trust.policy.coordinates import Reader
from sb3_trust.policy.parameters import Parts

GROWTH = 30.0
"""Weights are left alone until their feature's scale has grown this many times."""
LARGEST_WEIGHT = 0.5
"""The root mean square, in standard coordinates, that they are then brought under."""


class Outgrown:
    def __init__(self, readers: list[Reader], quietest: np.ndarray | None) -> None:
        """``quietest`` is each feature's mean and scale when the scale was least. The attribute is its next value."""
        self._readers = readers
        now = th.stack([readers[0].mean, readers[0].scale])
        before = now if quietest is None else th.as_tensor(quietest).to(now)
        self._centre, self._grown = before[0], now[1] > GROWTH * before[1]
        renewed = now[1] < before[1]
        if self._grown.any():
            renewed |= self._grown & ~th.stack([self._too_large(reader) for reader in readers]).any(0)
        self.quietest = th.where(renewed, now, before).cpu().numpy()

    def _too_large(self, reader: Reader) -> th.Tensor:
        return self._grown & ((reader.weight * reader.scale).square().mean(0) > LARGEST_WEIGHT**2)

    def halving(self, parameters: list[th.Tensor]) -> Parts:
        """The step that halves those of the weights that are too large, and keeps the layer's output at rest."""
        step: dict[th.Tensor, th.Tensor] = {}
        if self._grown.any():
            for reader in self._readers:
                if {reader.weight, reader.bias} <= set(parameters) and (columns := self._too_large(reader)).any():
                    half = reader.weight * columns / 2
                    step |= {reader.weight: -half, reader.bias: half @ self._centre}
        return step
