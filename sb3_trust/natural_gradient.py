"""The update of NPG and TRPO, top to bottom."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
import torch as th

from sb3_trust import arguments as rules
from sb3_trust.algorithm import TrustRegionAlgorithm
from sb3_trust.arguments import Auto
from sb3_trust.networks.autograd import AutogradNetwork
from sb3_trust.networks.network import Network
from sb3_trust.networks.parameters import Checkpoint, Parts
from sb3_trust.optim import Solution, conjugate_gradient
from sb3_trust.rollout.data import Rollout
from sb3_trust.step.constraints import ceilings, constrain
from sb3_trust.step.quadratic import QuadraticModel
from sb3_trust.step.region import Ceilings, Move, TrustRegion
from sb3_trust.step.update import Update

AIM = 1 - 1e-4
"""Steps aim just inside the radius, so that rounding does not decide on which side an exact model lands."""
LAYERWISE_DAMPING = 0.1
"""The share of `cg_damping` that it takes. Splitting the damping between two factors adds some of its own."""


@dataclass(eq=False, repr=False)
class NaturalGradientAlgorithm(TrustRegionAlgorithm):
    """A fit of the critic, and then a step along F⁻¹g. Subclasses say how much of the step is accepted."""

    _update_state: ClassVar[tuple[str, ...]] = (*TrustRegionAlgorithm._update_state, "_velocity")

    _: KW_ONLY
    cg_max_steps: Annotated[
        int | Auto,
        rules.integer(1),
        "The most iterations of conjugate gradient. None is 8, or 6 without a replay; under `textbook` it is 10.",
    ] = None
    cg_damping: Annotated[
        float | Auto,
        rules.NON_NEGATIVE,
        "Added to the diagonal of the Fisher matrix, which is summed over action dimensions. The layer-wise solve "
        "adds a tenth of it. None is 0.06 for each dimension, or 0.1 in all under `textbook`.",
    ] = None
    sub_sampling_factor: Annotated[
        int | Auto,
        rules.integer(1),
        "The Fisher matrix is estimated from `n_steps * n_envs / sub_sampling_factor` states, drawn from the whole "
        "replay. The gradient and the KL use all. "
        "None keeps 512 to 2,048 samples, or 128 to 512 images; it is 1 under `textbook`.",
    ] = None
    n_critic_updates: Annotated[
        int | Auto,
        rules.integer(0),
        "The length of the critic's fit, in epochs of one rollout. None is 12, or 3 to 4 without a replay; under "
        "`textbook` it is 10.",
    ] = None
    momentum: Annotated[
        float | Auto,
        rules.BELOW_ONE,
        "The decay of a running sum of natural gradients, along which steps are then taken. None is 0.",
    ] = None
    layerwise: Annotated[
        bool | Auto,
        rules.BOOLEAN,
        "Solve with a Kronecker-factored Fisher matrix (K-FAC) instead of conjugate gradient, if the actor's weights "
        "are all in plain Linear and Conv2d layers. None is on for images with no LSTM, unless `cg_max_steps` or "
        "`textbook` is given.",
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
        with self._all_or_nothing() as update:
            # Prepare: the old policy π_old, and the radius δ. New scales may use a quarter of δ.
            region = update.begin(self._network, self._radius())
            update.prepare()

            # Critic: fit V, which gives the advantages A, and with them the objective L = mean(r·A).
            # Update.objective lists what the defaults add to L.
            update.fit_critic(self.n_critic_updates)
            constraints = self._build_objective(update, self.n_critic_updates)

            # Gradient: g = ∇L.
            model, before = QuadraticModel(region, update.critic.coordinates, self.sub_sampling_factor), region.position
            gradient = model.gradient(region.objective)

            # Solve: x = F⁻¹g, where F is the Hessian of the KL. The step s is along x, as long as δ allows.
            solution = self._solve(model, gradient)
            step, must_gain = self._step(update, model, gradient, solution.x), True
            if constraints:
                solve = partial(self._solve, model)
                step, must_gain = constrain(step, gradient, constraints, region, model, solve, self.cg_damping)

            # Search: θ = θ + fraction·s. The KL and L are measured at each trial, and nothing moves after the last.
            move, forecast, reason = Move(), 0.0, "no positive curvature"
            if step is not None:
                origin = Checkpoint(region.network.actor_parameters)
                move = self._search(region, origin, model.to_raw(step), ceilings(constraints), must_gain)
                forecast, reason = move.fraction * float(gradient @ step), "every trial step rejected"
            if not move.fraction:
                update.stay(bool(gradient.any()), reason)
                self._velocity = None

            # Report where the policy was last measured.
            gain_ratio = (region.position.objective - before.objective) / forecast if forecast else 0.0
            update.report(constraints)
            update.log |= {"cg_steps": solution.steps, "cg_residual": solution.residual, "gain_ratio": gain_ratio}
            update.log |= {"backtracks": move.backtracks, "is_line_search_success": float(move.fraction > 0)}
            self._n_updates += 1

    @property
    def _is_layerwise(self) -> bool:
        """A `cg_max_steps` that is given later, to load() or by a callback, overrules the default too."""
        return bool(self.layerwise) and (self._is_ours("cg_max_steps") or not self._is_ours("layerwise"))

    def _network(self, rollout: Rollout) -> Network:
        if self._is_layerwise:  # It reads each layer through hooks, which the fast path never calls.
            return AutogradNetwork(self.policy, rollout, self._world, self._findings)
        return super()._network(rollout)

    def _solve(self, model: QuadraticModel, gradient: th.Tensor) -> Solution:
        x = model.solve_layerwise(gradient, LAYERWISE_DAMPING * self.cg_damping) if self._is_layerwise else None
        if x is not None:
            return Solution(x, 0, math.nan)
        return conjugate_gradient(model.fisher_product, gradient, self.cg_damping, self.cg_max_steps)

    def _step(self, update: Update, model: QuadraticModel, gradient: th.Tensor, x: th.Tensor) -> th.Tensor | None:
        """s = x·sqrt(2δ / xᵀFx), where δ is what is left of the radius; None if there is no such step."""
        radius = AIM * update.region.radius - update.region.position.kl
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

    def _search(
        self, region: TrustRegion, origin: Checkpoint, step: Parts, ceilings: Ceilings, must_gain: bool
    ) -> Move:
        """Move the actor from ``origin`` by some fraction of ``step``.

        ``must_gain`` is False for a step that was built to lower a cost, whatever that does to the objective.
        """
        raise NotImplementedError
