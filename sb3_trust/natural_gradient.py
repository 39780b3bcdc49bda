"""The update of NPG and TRPO, top to bottom."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch as th

from sb3_trust import arguments as rules
from sb3_trust.algorithm import TrustRegionAlgorithm
from sb3_trust.arguments import Auto
from sb3_trust.networks.parameters import Checkpoint, Parts
from sb3_trust.optim import conjugate_gradient
from sb3_trust.step.critic import fit_critic
from sb3_trust.step.quadratic import QuadraticModel
from sb3_trust.step.region import Move, TrustRegion

AIM = 1 - 1e-4
"""Steps aim just inside the radius, so that rounding does not decide on which side an exact model lands."""


@dataclass(eq=False, repr=False)
class NaturalGradientAlgorithm(TrustRegionAlgorithm):
    """A step along F⁻¹g, and then a fit of the critic. Subclasses say how much of the step is accepted."""

    _update_state: ClassVar[tuple[str, ...]] = (*TrustRegionAlgorithm._update_state, "_velocity")

    _: KW_ONLY
    cg_max_steps: Annotated[
        int | Auto, rules.integer(1), "The most iterations of conjugate gradient. None is 6, or 10 under `textbook`."
    ] = None
    cg_damping: Annotated[
        float | Auto,
        rules.NON_NEGATIVE,
        "Added to the diagonal of the Fisher matrix, which is summed over action dimensions. None is 0.1 to 0.5, by "
        "the action space, or 0.1 under `textbook`.",
    ] = None
    sub_sampling_factor: Annotated[
        int | Auto,
        rules.integer(1),
        "Conjugate gradient uses one sample in this many; the gradient, the step's length and the KL use all. None "
        "keeps half of a rollout of over 256, up to 2,048 samples, or fewer of images; it is 1 under `textbook`.",
    ] = None
    n_critic_updates: Annotated[
        int | Auto,
        rules.integer(0),
        "Epochs of the critic's fit on each rollout. None is 4, or 3 if the observations hold images; "
        "it is 10 under `textbook`.",
    ] = None
    momentum: Annotated[
        float | Auto,
        rules.BELOW_ONE,
        "The decay of the running sum of natural gradients along which steps are taken. None is 0.4 or 0.55, by the "
        "action space, or 0 under `textbook`.",
    ] = None
    damped_step: Annotated[
        bool,
        rules.BOOLEAN,
        "Count the damping in the step's length, as sb3-contrib does. Steps then fall short of `target_kl`.",
    ] = False

    def __post_init__(self, _init_setup_model: bool) -> None:
        self._velocity: np.ndarray | None = None
        super().__post_init__(_init_setup_model)

    def train(self) -> None:
        """One update, from the rollout in the buffer. The symbols are those of Schulman et al. (2015)."""
        with self._all_or_nothing():
            # Prepare: π_old, the objective L and the radius δ. New scales may use a quarter of δ.
            region = self._trust_region()
            scales = self._prepare(region)
            before = region.position

            # Gradient: g = ∇L.
            model = QuadraticModel(region, scales.coordinates, self.sub_sampling_factor)
            gradient = model.gradient(region.objective)

            # Solve: x = F⁻¹g, where F is the Hessian of the KL. The step s is along x, as long as δ allows.
            solution = conjugate_gradient(model.fisher_product, gradient, self.cg_damping, self.cg_max_steps)
            step = self._step(region, model, gradient, solution.x)

            # Search: θ = θ + fraction·s, with the KL and L measured at each trial.
            move = Move()
            if step is not None:
                move = self._search(region, Checkpoint(region.network.actor_parameters), model.to_raw(step))
            if step is None or not move.fraction:
                region.stay()
                self._velocity = None
                own_reason = "no positive curvature" if step is None else "every trial step rejected"
                self._log(gain_ratio=0.0, no_step_reason=self._why_no_step(region, bool(gradient.any())) or own_reason)
            else:
                gain = region.position.objective - before.objective
                self._log(gain_ratio=gain / (move.fraction * float(gradient @ step)))

            # Critic: fit V to the returns. If that could move the policy, it is measured and limited too.
            value_loss = fit_critic(region, *scales, self.n_critic_updates, self.batch_size, self._max_kl(region))

            # Measure: the log gets the KL from π_old to the policy as it is now.
            self._log(cg_steps=solution.steps, cg_residual=solution.residual, value_loss=value_loss)
            self._log(backtracks=move.backtracks, is_line_search_success=float(move.fraction > 0))
            self._finish(region, n_updates=1)

    def _step(self, region: TrustRegion, model: QuadraticModel, gradient: th.Tensor, x: th.Tensor) -> th.Tensor | None:
        """s = x·sqrt(2δ / xᵀFx), where δ is what is left of the radius; None if there is no such step."""
        radius = AIM * region.radius - region.position.kl
        if self.momentum:
            x = self._with_momentum(gradient, x)
        curvature = model.curvature(x)
        if self.damped_step:
            curvature += self.cg_damping * float(x @ x)
        return x * math.sqrt(2 * radius / curvature) if 0 < curvature < math.inf and radius > 0 else None

    def _with_momentum(self, gradient: th.Tensor, direction: th.Tensor) -> th.Tensor:
        """v = momentum·v + x / sqrt(gᵀx), or the last term alone if v would point against g.

        gᵀx is xᵀ(F + damping·I)x, so every rollout's direction counts equally, whatever the size of its gradient.
        """
        gain, earlier = float(gradient @ direction), self._velocity
        if not 0 < gain < math.inf:
            return direction
        velocity = direction / math.sqrt(gain)
        if earlier is not None and earlier.shape == velocity.shape:
            carried = velocity + self.momentum * th.as_tensor(earlier).to(velocity)
            velocity = carried if float(gradient @ carried) > 0 else velocity
        self._velocity = velocity.float().cpu().numpy()
        return velocity

    def _max_kl(self, region: TrustRegion) -> float:
        """The KL that a whole update may not exceed."""
        raise NotImplementedError

    def _search(self, region: TrustRegion, origin: Checkpoint, step: Parts) -> Move:
        """Move the actor from ``origin`` by some fraction of ``step``."""
        raise NotImplementedError
