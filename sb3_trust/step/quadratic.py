"""The local model behind a natural-gradient step: a linear objective and a quadratic KL."""

import math
from typing import NamedTuple

import torch as th

from sb3_trust.networks.families import Product
from sb3_trust.networks.network import Pass, Push
from sb3_trust.networks.parameters import Parts, Vector, require_finite_gradient, vector
from sb3_trust.rollout.data import Batch
from sb3_trust.scaling.coordinates import Coordinates
from sb3_trust.step.kronecker import Kronecker
from sb3_trust.step.objectives import Objective
from sb3_trust.step.region import TrustRegion


class _Linearized(NamedTuple):
    forward: Pass
    push: Push
    fisher: Product


class QuadraticModel:
    """Valid until the actor moves. Vectors are flat, in double precision and in standard coordinates.

    At the old policy the Hessian of the KL is JᵀHJ: J is the Jacobian of the network's outputs, and H the Hessian
    of the KL in those outputs. That needs no second derivative of the network.
    """

    def __init__(self, region: TrustRegion, coordinates: Coordinates, sub_sampling_factor: int) -> None:
        self._region, self._coordinates = region, coordinates
        self._kronecker: Kronecker | None = None
        self._input, self._output = self._vector(), self._vector()  # Reused, since making their views takes time.
        self._input_to_raw = coordinates.to_raw(self._input.parts)
        self._output_to_standard = coordinates.gradient_to_standard(self._output.parts)
        self._sample, self._is_subsampled = region.chunks, sub_sampling_factor > 1
        if sub_sampling_factor > 1 or region.rollout.first:
            self._sample = region.rollout.subsample(region.network.chunk, sub_sampling_factor)
        self._kept: tuple[Batch, _Linearized] | None = None

    def _vector(self) -> Vector:
        return vector(self._region.network.actor_parameters, self._region.rollout.device)

    def to_raw(self, direction: th.Tensor) -> Parts:
        """The change of each parameter, valid until the next call to any method."""
        self._input.flat.copy_(direction)
        self._input_to_raw()
        return self._input.parts

    def _reduced(self) -> th.Tensor:
        self._region.world.mean(self._output.flat)
        self._output_to_standard()
        return self._output.flat.double()

    def gradient(self, objective: Objective) -> th.Tensor:
        self._output.flat.zero_()
        pulls = objective.pulls()
        for batch in (*self._region.chunks, *self._region.reused_chunks) if pulls else ():
            objective.add_gradient(batch, 1 / self._region.rollout.size, self._output.parts, th.float64)
        gradient = self._reduced()
        require_finite_gradient(self._output, self._region.network.policy, "policy objective")
        return gradient

    def _linearized(self, batch: Batch) -> _Linearized:
        """The last one is kept, so a sample that fits one chunk is linearized once."""
        if self._kept is None or self._kept[0] is not batch:
            self._kept = None  # Free it before making the next.
            forward, push = self._region.network.linearize(batch)
            self._kept = batch, _Linearized(forward, push, self._region.network.family.fisher(forward.outputs.double()))
        return self._kept[1]

    def fisher_product(self, direction: th.Tensor) -> th.Tensor:
        """F·direction, on the subsample."""
        raw, weight = self.to_raw(direction), 1 / sum(len(batch.rows) for batch in self._sample)
        self._output.flat.zero_()
        for batch in self._sample:
            forward, push, fisher = self._linearized(batch)
            forward.pull(fisher(push(raw).double()).mul_(weight).float(), self._output.parts)
        return self._reduced()

    def solve_layerwise(self, gradient: th.Tensor, damping: float) -> th.Tensor | None:
        """About (F + damping·I)⁻¹·gradient, from the subsample. None if the actor has a layer of another kind."""
        self._kronecker = self._kronecker or Kronecker(self._region, self._sample, self._coordinates, damping)
        if self._region.world.any(not self._kronecker.is_whole):
            return None
        self._output.flat.copy_(gradient)
        self._kronecker.apply(*self._output)
        return self._region.world.mean(self._output.flat).double()

    def curvature(self, direction: th.Tensor) -> float:
        """directionᵀ·F·direction on the newest rollout, or on the replay's subsample if it is larger there.

        A step that is short on the newest states may undo what was learned on others.
        """
        if not 0 < float(direction.norm()) < math.inf:
            return 0.0
        region = self._region
        earlier = region.world.any(region.rollout.first > 0)
        by_secant = self._is_subsampled and region.network.is_slow_to_linearize and not region.position.kl
        sampled = float(self.curvatures(direction[None], self._sample)) if earlier or by_secant else 0.0
        newest = self._secant(direction, sampled) if by_secant else None
        if newest is None:
            newest = float(self.curvatures(direction[None], region.chunks))
        return max(newest, sampled) if earlier else newest

    def _secant(self, direction: th.Tensor, guess: float) -> float | None:
        """The curvature that the KL of a trial step shows, in one pass. None if that step was far from the radius.

        It errs on the high side, so that the step which is built on it seldom needs a second trial.
        """
        radius = self._region.radius
        if not (0 < guess < math.inf and 0 < radius < math.inf):
            return None
        squared = radius / guess  # For half the radius: the solve has sought out what its own samples barely feel.
        kl = self._region.kl_of(self.to_raw(direction * math.sqrt(squared)))
        return 2.15 * kl / squared if radius / 10 < kl < 10 * radius else None

    def curvatures(self, directions: th.Tensor, batches: list[Batch]) -> th.Tensor:
        """xᵀFy on these samples, for every pair of rows."""
        lengths, count = directions.norm(dim=1).clamp(min=1e-300), sum(len(batch.rows) for batch in batches)
        total = directions.new_zeros(len(directions), len(directions))
        for batch in batches:
            _, push, fisher = self._linearized(batch)
            tangents = [push(self.to_raw(row)).double() for row in directions / lengths[:, None]]
            total += th.stack([x.flatten() for x in tangents]) @ th.stack([fisher(x).flatten() for x in tangents]).T
        return self._region.world.mean(total / count) * th.outer(lengths, lengths)
