"""Limits on terms of the objective, and the steps that respect them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_trust.optim import Solution, constrained_step
from sb3_trust.step.quadratic import QuadraticModel
from sb3_trust.step.region import TrustRegion

STRETCH = 2.0


class Constraint(NamedTuple):
    """How far one update may raise a term."""

    aim: float
    """The change that the step is built for. Below 0, the term must fall."""
    share: float
    """The same as a share, from −1 to 1, of the most that any step within the radius could change it."""
    ceiling: float
    """The highest value at which a step is accepted."""
    recovering: bool
    """Whether the policy is over its limit, so that a step need not improve the objective."""
    advantages: th.Tensor
    """By how much each of the newest actions raises the term, times its importance weight."""

    def bound(self, most: float) -> float:
        return min(self.aim, self.share * most)


Constraints = dict[str, Constraint]


def ceilings(constraints: Constraints) -> dict[str, float]:
    return {name: constraint.ceiling for name, constraint in constraints.items()}


def constrain(
    step: th.Tensor | None,
    gradient: th.Tensor,
    constraints: Constraints,
    region: TrustRegion,
    model: QuadraticModel,
    solve: Callable[[th.Tensor], Solution],
    damping: float,
) -> tuple[th.Tensor | None, bool]:
    """The step of CPO (Achiam et al., 2017), and whether it should still improve the objective.

    It maximizes gᵀs within the KL of ``step``, with bₖᵀs bounded for each constraint's gradient bₖ. The optimum is a
    combination of the natural gradients of the objective and of the constraints, so only their weights are sought.
    """
    slopes = th.stack([model.gradient(region.objective.of(name)) for name in constraints])
    if step is not None and all(
        each.share >= 1 and float(slope @ step) <= each.aim
        for slope, each in zip(slopes, constraints.values(), strict=True)
    ):
        return step, True
    directions = th.stack([th.zeros_like(gradient) if step is None else step, *(solve(slope).x for slope in slopes)])
    fisher, overlaps, gain, rows = (
        x.cpu().numpy()
        for x in (
            model.curvatures(directions, region.chunks),
            directions @ directions.T,
            directions @ gradient,
            slopes @ directions.T,
        )
    )
    metric, kl = fisher + damping * overlaps, region.radius - region.position.kl if step is None else fisher[0, 0] / 2
    weights, size = np.eye(len(directions))[0], 2 * kl if step is None else metric[0, 0]
    if not kl > 0:
        return None, False
    for _ in range(4):  # The damping shapes the step, but only the KL limits its length.
        most = np.diagonal(rows, 1) * np.sqrt(size / np.maximum(metric.diagonal()[1:], 1e-300))
        bounds = np.array([each.bound(x) for each, x in zip(constraints.values(), most, strict=True)])
        weights = constrained_step(gain, metric / size, rows, bounds, STRETCH)
        taken = weights @ fisher @ weights / 2
        if weights @ metric @ weights < 0.999 * size or not taken > 0:
            break
        size *= kl / taken
    taken = weights @ fisher @ weights / 2
    if not 0 < taken < math.inf:
        return None, False
    weights *= min(math.sqrt(kl / taken), 1)
    return th.as_tensor(weights).to(directions) @ directions, bool((bounds >= 0).all())


def multipliers(constraints: Constraints, region: TrustRegion, weight: float) -> tuple[dict[str, float], float]:
    """The weights of the surrogate and of each constraint's term, for an optimizer that has no Fisher matrix.

    They solve the same problem for a policy with a parameter for every state and action, whose natural gradients
    are the advantages themselves. The second result is the share of the radius that the solution uses.
    ``weight`` is the importance weight that the newest advantages carry.
    """
    columns = th.stack([region.rollout.newest("advantages"), *(x.advantages for x in constraints.values())]).double()
    columns = (columns - columns.mean(1, keepdim=True)) / weight
    covariance = region.world.mean(columns @ columns.T / columns.shape[1]).cpu().numpy()
    size = 2 * max(region.radius, 1e-12)
    most = np.sqrt(size * covariance.diagonal()[1:])
    bounds = np.array([each.bound(x) for each, x in zip(constraints.values(), most, strict=True)])
    weights = constrained_step(covariance[0], covariance / size, covariance[1:], bounds, STRETCH)
    share = float(weights @ covariance @ weights) / size
    weights *= math.sqrt((covariance[0, 0] or 1) / size)
    return dict(zip(["surrogate", *constraints], weights.tolist(), strict=True)), share
