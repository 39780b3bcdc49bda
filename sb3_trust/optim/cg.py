"""Conjugate gradient."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch as th


class Solution(NamedTuple):
    x: th.Tensor
    steps: int
    residual: float
    """‖b − (A + damping·I)x‖ / ‖b‖."""


def conjugate_gradient(
    product: Callable[[th.Tensor], th.Tensor], b: th.Tensor, damping: float, max_steps: int, tolerance: float = 1e-5
) -> Solution:
    """Solve (A + damping·I) x = b for a symmetric A that is known only through ``product(v) = A v``.

    The tolerance is relative and ``product`` only sees unit vectors, so the scale of ``b`` does not matter even
    when the product works in single precision. A direction without positive curvature ends the iteration with the
    solution so far, which is zero if that direction was the first.
    """
    x = th.zeros_like(b)
    scale = float(b.norm())
    if scale == 0:
        return Solution(x, 0, 0.0)
    residual = b / scale
    direction = residual.clone()
    squared, steps = 1.0, 0
    while steps < max_steps and squared > tolerance**2:
        length = float(direction.norm())
        image = product(direction / length).mul(length).add_(direction, alpha=damping)
        curvature = float(direction @ image)
        if not 0 < curvature < math.inf:
            break
        x.add_(direction, alpha=squared / curvature)
        residual.sub_(image, alpha=squared / curvature)
        previous, squared = squared, float(residual @ residual)
        direction.mul_(squared / previous).add_(residual)
        steps += 1
    return Solution(x.mul_(scale), steps, math.sqrt(squared))
