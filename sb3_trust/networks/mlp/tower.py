"""A stack of linear layers and activations, with its derivatives written out.

Single steps run in NumPy, whose calls cost less. Batches multiply in torch, which obeys ``torch.set_num_threads``.
Both read the same memory, so a change to the weights is seen at once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn
from torch.nn.functional import linear

from sb3_trust.networks.parameters import Parts

_aten = th.ops.aten


class Activation(NamedTuple):
    apply: Callable[[np.ndarray, np.ndarray], Any]
    """``apply(x, out)``, as a ufunc is called."""
    chain: Callable[[th.Tensor, th.Tensor], th.Tensor]
    """``chain(x, output)`` is x times the slope at the point that gave ``output``."""


def _elu(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    below = np.expm1(np.minimum(x, 0))
    return np.maximum(x, below, out=out)


def activation_of(module: nn.Module) -> Activation | None:
    if type(module) is nn.Tanh:
        return Activation(np.tanh, _aten.tanh_backward.default)
    if type(module) is nn.ReLU:
        return Activation(
            lambda x, out: np.maximum(x, 0, out=out), lambda x, y: _aten.threshold_backward.default(x, y, 0)
        )
    if type(module) is nn.LeakyReLU and 0 <= (slope := module.negative_slope) <= 1:
        return Activation(
            lambda x, out: np.maximum(x, slope * x, out=out),
            lambda x, y: _aten.leaky_relu_backward.default(x, y, slope, True),
        )
    if type(module) is nn.ELU and module.alpha == 1:
        return Activation(
            _elu,
            lambda x, y: _aten.elu_backward.default(x, 1, 1, 1, True, y),
        )
    return None


class Tower:
    def __init__(self, layers: Sequence[nn.Linear], activations: Sequence[Activation]) -> None:
        self._layers = [(layer.weight, layer.bias) for layer in layers]
        self._activations = activations
        self._arrays = [(weight.detach().numpy().T, bias.detach().numpy()[None]) for weight, bias in self._layers]
        self._hidden = [(*pair, each.apply) for pair, each in zip(self._arrays[:-1], activations, strict=True)]
        self.parameters: list[th.Tensor] = [tensor for layer in self._layers for tensor in layer]
        self.width = sum(layer.in_features for layer in layers) + layers[-1].out_features

    def step(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last hidden layer and the outputs, for a few rows."""
        for weight, bias, apply in self._hidden:
            x = x.dot(weight)
            x += bias
            apply(x, x)
        weight, bias = self._arrays[-1]
        outputs = x.dot(weight)
        outputs += bias
        return x, outputs

    def forward(self, x: th.Tensor) -> list[th.Tensor]:
        """The trace: the input of every layer, and then the outputs."""
        trace = [x]
        for index, (weight, bias) in enumerate(self._layers):
            trace.append(linear(trace[-1], weight, bias))
            if index < len(self._activations):
                array = trace[-1].numpy()
                self._activations[index].apply(array, array)
        return trace

    def pull(self, trace: list[th.Tensor], cotangent: th.Tensor, into: Parts, latent: th.Tensor | None = None) -> None:
        """Backpropagate. ``latent`` is a further cotangent, of the last hidden layer."""
        for index in reversed(range(len(self._layers))):
            weight, bias = self._layers[index]
            if (part := into.get(weight)) is not None:
                part.addmm_(cotangent.T, trace[index])
            if (part := into.get(bias)) is not None:
                part.add_(cotangent.sum(0))
            if index:
                cotangent = cotangent.mm(weight) if latent is None else latent.addmm_(cotangent, weight)
                cotangent, latent = self._activations[index - 1].chain(cotangent, trace[index]), None

    def push(self, trace: list[th.Tensor], direction: Parts) -> tuple[th.Tensor | None, th.Tensor]:
        """The tangents of the last hidden layer, if there is one, and of the outputs."""
        hidden = None
        for index, (weight, bias) in enumerate(self._layers):
            changes = (direction[p] if p in direction else th.zeros_like(p) for p in (weight, bias))
            tangent = linear(trace[index], *changes)
            if hidden is not None:
                tangent.addmm_(hidden, weight.T)
            if index < len(self._activations):
                hidden = self._activations[index].chain(tangent, trace[index + 1])
        return hidden, tangent
