"""Standard coordinates: updates that do not depend on the units of observations, actions and rewards.

A layer ``W x + b`` that reads observations is treated as ``W' (x − mean) / scale + b'``, and a head as
``unit · (W' h + b')``. Steps are chosen for W' and b' and mapped back, so the policy stays a stock SB3 policy on
raw observations, and new statistics never change what it computes.
"""

from typing import NamedTuple

import torch as th

from sb3_trust.policy.parameters import Parts


class Reader(NamedTuple):
    """The change raw = T·standard for a layer that reads observations. Each method works in place."""

    weight: th.Tensor
    bias: th.Tensor
    mean: th.Tensor
    scale: th.Tensor

    def to_raw(self, weight: th.Tensor, bias: th.Tensor) -> None:
        bias.addmv_(weight.div_(self.scale), self.mean, alpha=-1)

    def to_standard(self, weight: th.Tensor, bias: th.Tensor) -> None:
        bias.addmv_(weight, self.mean)
        weight.mul_(self.scale)

    def transpose(self, weight: th.Tensor, bias: th.Tensor) -> None:
        weight.addr_(bias, self.mean, alpha=-1).div_(self.scale)


class Writer(NamedTuple):
    """The same for a layer whose outputs have units."""

    weight: th.Tensor
    bias: th.Tensor
    unit: th.Tensor

    def to_raw(self, weight: th.Tensor, bias: th.Tensor) -> None:
        weight.T.mul_(self.unit)
        bias.mul_(self.unit)

    def to_standard(self, weight: th.Tensor, bias: th.Tensor) -> None:
        weight.T.div_(self.unit)
        bias.div_(self.unit)

    def transpose(self, weight: th.Tensor, bias: th.Tensor) -> None:
        self.to_raw(weight, bias)


class Coordinates:
    def __init__(self, changes: list[Reader | Writer]) -> None:
        self.changes = changes

    def within(self, parts: Parts) -> "Coordinates":
        """The changes that concern these parameters."""
        return Coordinates([change for change in self.changes if change.weight in parts and change.bias in parts])

    def _apply(self, method: str, parts: Parts) -> None:
        for change in self.changes:
            getattr(change, method)(parts[change.weight], parts[change.bias])

    def to_raw(self, parts: Parts) -> None:
        self._apply("to_raw", parts)

    def to_standard(self, parts: Parts) -> None:
        self._apply("to_standard", parts)

    def gradient_to_standard(self, parts: Parts) -> None:
        self._apply("transpose", parts)
