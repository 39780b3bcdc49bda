"""(F + damping·I)⁻¹ layer by layer, for the price of one pass. Through a CNN, conjugate gradient takes dozens.

Each linear or convolutional layer's block of F is taken to be the Kronecker product of two small covariances: of
the layer's inputs, and of the score's gradient in its outputs (Martens and Grosse, 2015; Grosse and Martens, 2016).
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch as th
from torch import nn
from torch.nn.functional import pad

from sb3_trust.networks.parameters import Parts
from sb3_trust.rollout.data import Batch, spread_out
from sb3_trust.scaling.coordinates import Coordinates
from sb3_trust.scaling.layers import is_scalable, trainable
from sb3_trust.step.region import TrustRegion

MOST_ROWS = 2048
"""About this many of a layer's inputs are read. A convolution has one at each position of each image."""


class Kronecker:
    def __init__(self, region: TrustRegion, sample: list[Batch], coordinates: Coordinates, damping: float) -> None:
        network, count = region.network, sum(len(batch.rows) for batch in sample)
        actor = set(network.actor_parameters)
        layers = [x for x in network.policy.modules() if _is_plain(x) and x.weight in actor]
        seen: dict[nn.Module, list[Any]] = {}
        with _recording(layers, seen, count):
            for batch in sample:
                forward = network.actor(batch)
                forward.pull(network.family.score(forward.outputs, batch.take(region.old.actions)), {})
        matrices = [parameter for parameter in actor if parameter.dim() > 1]
        self.is_whole = sorted(map(id, matrices)) == sorted(id(layer.weight) for layer in seen)
        """Whether each of the actor's matrices has a block. Its other parameters get a curvature of 1."""
        self._other, self._blocks = 1 / (1 + damping), []
        for layer, parts in seen.items() if self.is_whole else ():
            inputs, gradients = (th.cat([part[index] for part in parts]) for index in (0, 1))
            (weight, bias), ones = trainable(layer), inputs.new_ones(len(inputs))
            coordinates.inputs_to_standard(weight, inputs, ones)
            coordinates.outputs_to_standard(weight, gradients)
            inputs = inputs.flatten(1) if bias is None else th.cat([inputs.flatten(1), ones[:, None]], dim=1)
            gradients *= math.sqrt(sum(part[2] for part in parts) / count)
            # The damping is split between the factors, in proportion to their sizes.
            balance = (inputs.square().mean() / gradients.square().mean()).sqrt().nan_to_num(1).clamp(1e-4, 1e4)
            root = math.sqrt(max(damping, 1e-6))
            self._blocks.append((weight, bias, _inverse(inputs, root * balance), _inverse(gradients, root / balance)))

    def apply(self, flat: th.Tensor, parts: Parts) -> None:
        """In place, to a vector in standard coordinates."""
        flat *= self._other
        for weight, bias, by_inputs, by_outputs in self._blocks:
            matrix = parts[weight].flatten(1)
            matrix = matrix if bias is None else th.cat([matrix, parts[bias][:, None]], dim=1)
            matrix = by_outputs(by_inputs(matrix).T).T / self._other
            parts[weight].copy_(matrix[:, : weight[0].numel()].reshape(weight.shape))
            if bias is not None:
                parts[bias].copy_(matrix[:, -1])


def _is_plain(layer: Any) -> bool:
    return is_scalable(layer) and type(layer) in (nn.Linear, nn.Conv2d)


@contextlib.contextmanager
def _recording(layers: list[Any], seen: dict[Any, list[Any]], count: int) -> Iterator[None]:
    """Notes some rows of each layer's input, the gradients in its outputs there, and how many rows there were."""

    def note(layer: Any, args: Any, output: th.Tensor) -> None:
        if not (args and output.requires_grad and (type(layer) is nn.Linear or output.dim() == 4)):
            return
        given, is_linear = args[0].detach(), type(layer) is nn.Linear
        grid = output.shape[:-1] if is_linear else (len(output), *output.shape[2:])
        total = math.prod(grid)
        flat = th.as_tensor(spread_out(math.ceil(MOST_ROWS * len(output) / count), total))
        places = th.stack(th.unravel_index(flat, grid)).to(output.device).unbind()
        inputs = (given if is_linear else _patches(layer, given))[places].float()

        def note_gradient(gradient: th.Tensor) -> None:
            rows = (gradient if is_linear else gradient.movedim(1, -1))[places].float()
            seen.setdefault(layer, []).append((inputs, rows, total))

        output.register_hook(note_gradient)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(note))
        yield


def _patches(layer: Any, images: th.Tensor) -> th.Tensor:
    """A view of what the convolution reads, with axes (image, row, column, channel, kernel row, kernel column)."""
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(layer.kernel_size, layer.dilation, strict=True)]
    if layer.padding == "same":
        images = pad(images, [side for span in spans[::-1] for side in ((span - 1) // 2, span // 2)])
    elif layer.padding != "valid" and any(layer.padding):
        images = pad(images, [side for side in layer.padding[::-1] for _ in range(2)])
    for axis, span, stride, dilation in zip((2, 3), spans, layer.stride, layer.dilation, strict=True):
        images = images.unfold(axis, span, stride)[..., ::dilation]
    return images.movedim(1, 3)


def _inverse(rows: th.Tensor, damping: th.Tensor) -> Callable[[th.Tensor], th.Tensor]:
    """Multiplication from the right by the inverse of the rows' damped second moment. With few rows, Woodbury's."""
    rows, few = rows / math.sqrt(len(rows)), len(rows) < rows.shape[1]
    moment = rows @ rows.T if few else rows.T @ rows
    damping = damping + 1e-5 * moment.trace()  # Keeps single precision enough.
    moment.diagonal().add_(damping)
    factor = th.linalg.cholesky_ex(moment).L
    if not few:
        return lambda matrix: th.cholesky_solve(matrix.T, factor).T
    basis = th.linalg.solve_triangular(factor, rows, upper=False)
    return lambda matrix: th.addmm(matrix, matrix @ basis.T, basis, alpha=-1).div_(damping)
