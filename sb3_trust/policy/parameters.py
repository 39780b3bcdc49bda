"""Sets of parameters as flat vectors, and moves that can be taken back."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch as th

Parts = Mapping[th.Tensor, th.Tensor]
"""For each parameter, a tensor of its shape: a gradient, a direction or a value."""


class Vector(NamedTuple):
    flat: th.Tensor
    parts: Parts
    """Views of ``flat``."""


def vector(parameters: list[th.Tensor], device: th.device, values: th.Tensor | None = None) -> Vector:
    """A single-precision vector over ``parameters``: a copy of ``values``, or zeros."""
    sizes = [parameter.numel() for parameter in parameters]
    flat = th.zeros(sum(sizes), device=device) if values is None else values.to(device, th.float32, copy=True)
    return Vector(flat, {p: part.view(p.shape) for p, part in zip(parameters, flat.split(sizes), strict=True)})


def require_finite_gradient(gradient: Vector, policy: th.nn.Module, of: str) -> None:
    if gradient.flat.isfinite().all():
        return
    parts = gradient.parts
    names = [name for name, p in policy.named_parameters() if p in parts and not parts[p].isfinite().all()]
    raise ValueError(
        f"Non-finite gradient of the {of} in {', '.join(names)}. The weights and the optimizer are unchanged."
    )


class Origin:
    """Remembers the values of tensors, and sets them in place relative to those values."""

    def __init__(self, tensors: Iterable[th.Tensor]) -> None:
        self.values = {tensor: tensor.detach().clone() for tensor in tensors}

    def displacement(self) -> Parts:
        """How far the floating-point tensors are from here now. Those that did not move are left out."""
        return {
            tensor: tensor.detach() - value
            for tensor, value in self.values.items()
            if tensor.is_floating_point() and not th.equal(tensor, value)
        }

    def move(self, step: Parts, fraction: float) -> None:
        """Go to ``origin + fraction * step``; at 0, exactly to the origin, whatever ``step`` holds."""
        for tensor, change in step.items():
            tensor.data.copy_(self.values[tensor].add(change, alpha=fraction) if fraction else self.values[tensor])

    def restore(self, tensors: Iterable[th.Tensor] | None = None) -> None:
        for tensor in self.values if tensors is None else tensors:
            tensor.data.copy_(self.values[tensor])
