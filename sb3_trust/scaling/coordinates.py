"""Standard coordinates: updates that do not depend on the units of observations, actions and rewards.

A layer ``W x + b`` that reads observations is treated as ``W' ((x − centre)·gain) + b'``, and a head as
``unit · (W' h + b')``. Steps are chosen for W' and b' and mapped back, so the policy stays a stock SB3 policy on
raw observations, and new statistics do not change what it computes.
"""

from collections.abc import Sequence

import torch as th

from sb3_trust.networks.parameters import Parts


class InputScale:
    """For a layer that reads observations. Each method changes the layer's entries of ``parts`` in place."""

    def __init__(self, weight: th.Tensor, bias: th.Tensor | None, centre: th.Tensor, gain: th.Tensor) -> None:
        if bias is None:  # Nothing can take the centre up, so it counts as part of the input's size.
            centre, gain = 0 * centre, gain / th.hypot(centre * gain, th.ones_like(gain))
        self.weight, self.bias, self.centre = weight, bias, centre
        self.gain = along_inputs(gain, weight)

    def to_raw(self, parts: Parts) -> None:
        weight = parts[self.weight].mul_(self.gain)
        if self.bias is not None:
            parts[self.bias].addmv_(by_input(weight), self.centre, alpha=-1)

    def to_standard(self, parts: Parts) -> None:
        if self.bias is not None:
            parts[self.bias].addmv_(by_input(parts[self.weight]), self.centre)
        parts[self.weight].div_(self.gain)

    def gradient_to_standard(self, parts: Parts) -> None:
        weight = parts[self.weight]
        if self.bias is not None and weight.dim() == 2:
            weight.addr_(parts[self.bias], self.centre, alpha=-1)
        elif self.bias is not None:
            weight.sub_(along_inputs(th.outer(parts[self.bias], self.centre), weight))
        weight.mul_(self.gain)


class OutputScale:
    """The same for a linear layer whose outputs have units."""

    def __init__(self, weight: th.Tensor, bias: th.Tensor, unit: th.Tensor) -> None:
        self.weight, self.bias, self.unit = weight, bias, unit

    def to_raw(self, parts: Parts) -> None:
        parts[self.weight].T.mul_(self.unit)
        parts[self.bias].mul_(self.unit)

    def to_standard(self, parts: Parts) -> None:
        parts[self.weight].T.div_(self.unit)
        parts[self.bias].div_(self.unit)

    gradient_to_standard = to_raw


class Coordinates:
    """The scales of all layers. With none, standard coordinates are the raw ones."""

    def __init__(self, scales: Sequence[InputScale | OutputScale] = ()) -> None:
        self._scales = scales

    def within(self, parts: Parts) -> "Coordinates":
        """The scales that concern these parameters."""
        return Coordinates([x for x in self._scales if x.weight in parts and (x.bias is None or x.bias in parts)])

    def to_raw(self, parts: Parts) -> None:
        for scale in self._scales:
            scale.to_raw(parts)

    def to_standard(self, parts: Parts) -> None:
        for scale in self._scales:
            scale.to_standard(parts)

    def gradient_to_standard(self, parts: Parts) -> None:
        for scale in self._scales:
            scale.gradient_to_standard(parts)


def along_inputs(values: th.Tensor, weight: th.Tensor) -> th.Tensor:
    """A number for each input, shaped to multiply ``weight``. A convolution's inputs are its channels."""
    return values.reshape(*values.shape, *[1] * (weight.dim() - 2))


def by_input(weight: th.Tensor) -> th.Tensor:
    """The matrix by which a layer multiplies an input that is the same everywhere."""
    return weight if weight.dim() == 2 else weight.flatten(2).sum(2)
