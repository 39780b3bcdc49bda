"""Standard coordinates: updates that do not depend on the units of observations, actions and rewards.

A layer ``W x + b`` that reads observations is treated as ``W' ((x − centre)·gain) + b'``, and a head as
``unit · (W' h + b')``. Steps are chosen for W' and b' and mapped back, so the policy stays a stock SB3 policy on
raw observations, and new statistics do not change what it computes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch as th

from sb3_trust.networks.parameters import Parts


class InputScale:
    """For a layer that reads observations. Each method changes a weight and a bias of the layer's shape in place.

    They are tensors or NumPy arrays, like ``centre`` and ``gain``.
    """

    def __init__(self, weight: th.Tensor, bias: th.Tensor | None, centre: th.Tensor, gain: th.Tensor) -> None:
        if bias is None:  # Nothing can take the centre up, so it counts as part of the input's size.
            centre, gain = 0 * centre, gain / th.hypot(centre * gain, th.ones_like(gain))
        self.weight, self.bias = weight, bias
        self.centre, self.gain = _quick(centre), _quick(along_inputs(gain, weight))

    def to_raw(self, weight: Any, bias: Any) -> None:
        weight *= self.gain
        if bias is not None:
            bias -= by_input(weight) @ self.centre

    def to_standard(self, weight: Any, bias: Any) -> None:
        if bias is not None:
            bias += by_input(weight) @ self.centre
        weight /= self.gain

    def gradient_to_standard(self, weight: Any, bias: Any) -> None:
        if bias is not None:
            weight -= along_inputs(bias[:, None] * self.centre, weight)
        weight *= self.gain


class OutputScale:
    """The same for a linear layer whose outputs have units."""

    def __init__(self, weight: th.Tensor, bias: th.Tensor, unit: th.Tensor) -> None:
        self.weight, self.bias, self.unit, self._column = weight, bias, _quick(unit), _quick(unit[:, None])

    def to_raw(self, weight: Any, bias: Any) -> None:
        weight *= self._column
        bias *= self.unit

    def to_standard(self, weight: Any, bias: Any) -> None:
        weight /= self._column
        bias /= self.unit

    gradient_to_standard = to_raw


class Coordinates:
    """The scales of all layers. With none, standard coordinates are the raw ones."""

    def __init__(self, scales: Sequence[InputScale | OutputScale] = ()) -> None:
        self._scales = scales

    def to_raw(self, parts: Parts) -> Callable[[], None]:
        """A function that converts ``parts`` in place, as far as they cover the layers, each time that it is called."""
        return self._conversion("to_raw", parts)

    def to_standard(self, parts: Parts) -> Callable[[], None]:
        return self._conversion("to_standard", parts)

    def gradient_to_standard(self, parts: Parts) -> Callable[[], None]:
        return self._conversion("gradient_to_standard", parts)

    def inputs_to_standard(self, weight: th.Tensor, rows: th.Tensor, ones: th.Tensor) -> None:
        """Convert some inputs of the layer with this weight, in place. ``ones`` is what its bias multiplies."""
        for scale in self._scales:
            if scale.weight is weight and isinstance(scale, InputScale):
                scale.gradient_to_standard(_quick(rows), _quick(ones))

    def outputs_to_standard(self, weight: th.Tensor, gradients: th.Tensor) -> None:
        """The same for rows of gradients in its outputs."""
        for scale in self._scales:
            if scale.weight is weight and isinstance(scale, OutputScale):
                _quick(gradients)[:] *= scale.unit

    def _conversion(self, method: str, parts: Parts) -> Callable[[], None]:
        calls = [
            (
                getattr(scale, method),
                _quick(parts[scale.weight]),
                None if scale.bias is None else _quick(parts[scale.bias]),
            )
            for scale in self._scales
            if scale.weight in parts and (scale.bias is None or scale.bias in parts)
        ]

        def convert() -> None:
            for function, weight, bias in calls:
                function(weight, bias)

        return convert


def _quick(tensor: th.Tensor) -> Any:
    """On the CPU, a NumPy view of it, whose small operations cost a third as much."""
    return tensor.detach().numpy() if tensor.is_cpu else tensor.detach()


def along_inputs(values: Any, weight: Any) -> Any:
    """A number for each input, shaped to multiply ``weight``. A convolution's inputs are its channels."""
    return values if weight.ndim == 2 else values.reshape(*values.shape, *[1] * (weight.ndim - 2))


def by_input(weight: Any) -> Any:
    """The matrix by which a layer multiplies an input that is the same everywhere."""
    return weight if weight.ndim == 2 else weight.sum(tuple(range(2, weight.ndim)))
