"""Minibatch epochs with the policy's own optimizer."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch as th

from sb3_trust.compat.adam import stepper
from sb3_trust.distributed.world import World
from sb3_trust.networks.network import AddGradient, Network
from sb3_trust.networks.parameters import require_finite_gradient, vector
from sb3_trust.rollout.data import Batch
from sb3_trust.scaling.coordinates import Coordinates


def descend(
    network: Network,
    parameters: list[th.Tensor],
    losses: Mapping[str, AddGradient],
    minibatches: Iterable[list[Batch]],
    coordinates: Coordinates,
    max_grad_norm: float,
    world: World,
) -> None:
    """Step ``parameters``, and no others, down the sum of ``losses``. The optimizer sees standard coordinates."""
    if not parameters:
        return
    optimizer, gradient = network.policy.optimizer, vector(parameters, parameters[0].device)
    values = {parameter: parameter.data for parameter in parameters}
    # A round trip through the coordinates rounds the weights, which a learning rate of 0 should leave exact.
    coordinates = coordinates if any(group["lr"] for group in optimizer.param_groups) else Coordinates()
    to_standard, to_raw = coordinates.to_standard(values), coordinates.to_raw(values)
    gradient_to_standard = coordinates.gradient_to_standard(gradient.parts)
    optimizer.zero_grad()
    for parameter, part in gradient.parts.items():
        # A fused optimizer reads the gradient in its parameter's memory layout.
        parameter.grad = (
            part if part.dtype == parameter.dtype and parameter.is_contiguous() else th.empty_like(parameter)
        )
    grads: list[Any] = [(parameter, parameter.grad, part) for parameter, part in gradient.parts.items()]
    step, names = stepper(optimizer, parameters), " and the ".join(losses)
    witness = gradient if gradient.flat.is_cpu else vector(parameters, gradient.flat.device)
    for minibatch in minibatches:
        gradient.flat.zero_()
        scale = 1 / sum(len(batch.rows) for batch in minibatch if not batch.earlier)
        for batch in minibatch:
            for add_gradient in losses.values():
                add_gradient(batch, scale, gradient.parts)
        world.mean(gradient.flat)
        gradient_to_standard()
        if not gradient.flat.is_cpu:  # Reading the norm would wait for the GPU, so the first bad gradient is kept.
            witness.flat.copy_(gradient.flat.where(witness.flat.isfinite().all(), witness.flat))
            gradient.flat.mul_((max_grad_norm / gradient.flat.norm()).clamp(max=1))
        elif not math.isfinite(norm := math.sqrt(gradient.flat.dot(gradient.flat))):
            require_finite_gradient(gradient, network.policy, names)
        elif norm > max_grad_norm:
            gradient.flat.mul_(max_grad_norm / norm)
        for parameter, grad, part in grads:  # Autograd has cleared them.
            parameter.grad = grad if grad is part else grad.copy_(part)
        to_standard()
        step()
        to_raw()
    optimizer.zero_grad()
    if not math.isfinite(th.stack([value.sum().abs().float() for value in parameters]).sum()):
        require_finite_gradient(witness, network.policy, names)
        raise ValueError("The optimizer made the weights non-finite, so the update was undone. Lower learning_rate.")
