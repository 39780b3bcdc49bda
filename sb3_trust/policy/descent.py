"""Minibatch epochs with the policy's own optimizer, and the losses that they descend."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch as th

from sb3_trust.policy.coordinates import Coordinates
from sb3_trust.policy.parameters import Parts, require_finite_gradient, vector
from sb3_trust.policy.region import TrustRegion
from sb3_trust.policy.samples import Batch


class Loss(Protocol):
    name: str

    def add_gradient(self, batch: Batch, weight: float, into: Parts) -> None:
        """Add ``weight`` times the gradient of the loss, summed over the batch."""


class ValueLoss:
    """coef·((V − R) / unit)², with V kept within ``clip`` of the collected value if that is given."""

    name = "value loss"

    def __init__(self, region: TrustRegion, unit: float, coef: float = 1.0, clip: float | None = None) -> None:
        self._region, self._slope, self._clip = region, 2 * coef / unit**2, clip
        self._squares, self._count = th.zeros((), dtype=th.float64, device=region.samples.device), 0

    def add_gradient(self, batch: Batch, weight: float, into: Parts) -> None:
        samples = self._region.samples
        forward = self._region.network.critic(batch, into)
        values, returns = forward.outputs.view(-1), samples.returns.index_select(0, batch.rows)
        slope = error = values - returns
        if self._clip is not None:
            old = samples.old_values[batch.rows]
            error = old + (values - old).clamp(-self._clip, self._clip) - returns
            slope = error * ((values - old).abs() <= self._clip)
        self._squares += error.dot(error)
        self._count += len(error)
        forward.pull(slope.view(-1, 1) * (self._slope * weight), into)

    def mean(self) -> float:
        """The squared error over all minibatches, in the reward's units. With no fit, that of the collected values."""
        samples = self._region.samples
        squares = self._squares / self._count if self._count else (samples.old_values - samples.returns).square().mean()
        return float(self._region.world.mean(squares))


class PenalizedLoss:
    """−L + β·KL(old ‖ new) − ent_coef·entropy, where L is mean(r·A) or PPO's clipped form of it.

    r·A can grow exponentially in a step whose KL grows quadratically, so a network that can single out one state
    gains by moving that state very far. Past ``max_ratio``, c, r is replaced by c·(1 + log(r / c)).
    """

    name = "policy loss"

    def __init__(self, region: TrustRegion, kl_coef: float, max_ratio: float, clip: float | None) -> None:
        self._region, self._kl_coef, self._max_ratio, self._clip = region, kl_coef, max_ratio, clip
        self._old_log_probs = region.old_log_probs.float()
        self._clipped, self._count = th.zeros((), device=region.samples.device), 0

    def add_gradient(self, batch: Batch, weight: float, into: Parts) -> None:
        region, family = self._region, self._region.family
        forward = region.network.actor(batch)
        actions, old, old_log_probs, advantages = (
            column.index_select(0, batch.rows)
            for column in (region.actions, region.old, self._old_log_probs, region.advantages)
        )
        ratio = (family.log_prob(forward.outputs, actions) - old_log_probs).exp_()
        pressure = ratio.clamp(max=self._max_ratio) * advantages
        if self._clip is not None:
            outside = (ratio - 1).abs() > self._clip
            pressure.masked_fill_(outside & ((ratio > 1) == (advantages > 0)), 0)
            self._clipped += outside.sum()
            self._count += len(outside)
        cotangent = family.score(forward.outputs, actions) * pressure.unsqueeze(1)
        if self._kl_coef:
            cotangent.sub_(family.kl_gradient(old, forward.outputs), alpha=self._kl_coef)
        if region.ent_coef:
            cotangent.add_(family.entropy_gradient(forward.outputs), alpha=region.ent_coef)
        forward.pull(cotangent.mul_(-weight), into)

    def clip_fraction(self) -> float:
        return float(self._region.world.mean(self._clipped / max(self._count, 1)))


def descend(
    region: TrustRegion,
    coordinates: Coordinates,
    parameters: list[th.Tensor],
    losses: Sequence[Loss],
    epochs: int,
    batch_size: int,
    max_grad_norm: float = math.inf,
) -> None:
    """Step ``parameters``, and no others, down the sum of ``losses``. The optimizer sees standard coordinates."""
    samples, policy = region.samples, region.samples.policy
    gradient = vector(parameters, samples.device)
    values = {parameter: parameter for parameter in parameters}
    # A round trip through the coordinates rounds the weights, which a learning rate of 0 should leave exact.
    coordinates = coordinates.within(values if any(group["lr"] for group in policy.optimizer.param_groups) else {})
    policy.optimizer.zero_grad()
    for _ in range(epochs if parameters else 0):
        for minibatch in samples.minibatches(region.network.chunk, batch_size):
            gradient.flat.zero_()
            weight = 1 / sum(len(batch.rows) for batch in minibatch)
            for batch in minibatch:
                for loss in losses:
                    loss.add_gradient(batch, weight, gradient.parts)
            region.world.mean(gradient.flat)
            coordinates.gradient_to_standard(gradient.parts)
            norm = math.sqrt(gradient.flat.dot(gradient.flat))
            if not math.isfinite(norm):
                require_finite_gradient(gradient, policy, " and the ".join(loss.name for loss in losses))
            if norm > max_grad_norm:
                gradient.flat.mul_(max_grad_norm / norm)
            for parameter, part in gradient.parts.items():
                # A fused optimizer reads the gradient in its parameter's memory layout.
                alike = part.dtype == parameter.dtype and parameter.is_contiguous()
                parameter.grad = part if alike else th.empty_like(parameter).copy_(part)
            coordinates.to_standard(values)
            policy.optimizer.step()
            coordinates.to_raw(values)
    policy.optimizer.zero_grad()
    if not all(math.isfinite(value.sum().abs()) for value in values.values()):
        raise ValueError("The optimizer made the weights non-finite, so the update was undone. Lower learning_rate.")
