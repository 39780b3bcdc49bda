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
    """Solve (A + damping·I) x = b for a symmetric A that is known only through ``product(v) = A v``, a new tensor.

    The tolerance is relative and ``product`` only sees unit vectors, so the scale of ``b`` does not matter even
    when the product works in single precision. A direction without positive curvature ends the iteration with the
    solution so far, which is zero if that direction was the first.
    """
    scale = b.norm()
    x, residual = th.zeros_like(b), b / scale.where(scale > 0, 1)
    direction, unit = residual.clone(), th.empty_like(residual)
    # The scalars stay tensors, so that a GPU need not be waited for. Once `going` is False, steps change nothing.
    going, steps, squared = scale > 0, th.zeros_like(scale), (scale > 0).to(scale)
    for step in range(max_steps):
        if (b.is_cpu or step % 16 == 15) and not going:
            break
        length = direction.norm()
        image = product(th.div(direction, length, out=unit)).mul_(length).add_(direction, alpha=damping)
        rate = squared / (direction @ image)
        going &= (rate > 0) & (rate < math.inf)
        rate = rate.where(going, 0)
        x.addcmul_(direction, rate)
        residual.addcmul_(image.nan_to_num_(), rate, value=-1)
        previous, squared = squared, residual @ residual
        direction.mul_((squared / previous).where(going, 0)).add_(residual)
        steps += going
        going &= squared > tolerance**2
    count, left = th.stack([steps, squared]).tolist()
    return Solution(x.mul_(scale), int(count), math.sqrt(left))
