"""What NPG and TRPO share: the direction, its length, and the critic's fit."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_trust import arguments as rules
from sb3_trust.arguments import Auto
from sb3_trust.base import TrustRegionAlgorithm
from sb3_trust.optim import conjugate_gradient
from sb3_trust.policy.parameters import Origin, Parts
from sb3_trust.policy.quadratic import QuadraticModel
from sb3_trust.policy.region import Move
from sb3_trust.policy.update import Update
from sb3_trust.tuning import tuning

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

    def _defaults(self) -> dict[str, Any]:
        shared = super()._defaults()
        if self.textbook:
            solver = {"cg_max_steps": 10, "cg_damping": 0.1, "sub_sampling_factor": 1}
            return shared | solver | {"momentum": 0.0, "n_critic_updates": 10}
        space, size = self.observation_space, (self.n_steps or shared["n_steps"]) * self.n_envs
        if self._has_images():
            kept = min(max(3_000_000 // spaces.flatdim(space), 64), 256)
        else:
            kept = min(max(math.ceil(size / 2), 256), 2048)
        return shared | {
            "cg_max_steps": 6,
            "cg_damping": tuning(self.action_space).cg_damping,
            "momentum": tuning(self.action_space).momentum,
            "n_critic_updates": 3 if self._has_images() else 4,
            "sub_sampling_factor": math.ceil(size / kept),
        }

    def train(self) -> None:
        """Update the actor and the critic from the rollout buffer."""
        with self._update() as update:
            self._improve_actor(update)
            self._log(value_loss=update.fit_critic(self.n_critic_updates, self.batch_size, self._max_kl(update)))
            self._n_updates += 1

    def _improve_actor(self, update: Update) -> None:
        region, before = update.region, update.region.position
        model = QuadraticModel(region, update.coordinates, self.sub_sampling_factor)
        solution = conjugate_gradient(model.fisher_product, model.gradient, self.cg_damping, self.cg_max_steps)
        step = self._step(update, model, solution.x)
        move = (
            Move()
            if step is None
            else self._accept(update, Origin(region.network.actor_parameters), model.to_raw(step))
        )

        self._log(cg_steps=solution.steps, cg_residual=solution.residual)
        self._log(backtracks=move.backtracks, is_line_search_success=float(move.fraction > 0))
        if step is None or not move.fraction:
            self._velocity = None
            update.stay()
            self._log(gain_ratio=0.0, no_step_reason=_why_no_step(update, model, step))
        else:
            expected = move.fraction * float(model.gradient @ step)
            self._log(gain_ratio=(region.position.objective - before.objective) / expected)

    def _step(self, update: Update, model: QuadraticModel, direction: th.Tensor) -> th.Tensor | None:
        """s = x·sqrt(2δ / xᵀFx), where δ is what is left of the radius; None if there is no such step."""
        radius = AIM * update.target_kl - update.region.position.kl
        if self.momentum:
            direction = self._with_momentum(model.gradient, direction)
        curvature = model.curvature(direction)
        if self.damped_step:
            curvature += self.cg_damping * float(direction @ direction)
        return direction * math.sqrt(2 * radius / curvature) if 0 < curvature < math.inf and radius > 0 else None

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

    def _max_kl(self, update: Update) -> float:
        """The KL that a whole update may not exceed."""
        raise NotImplementedError

    def _accept(self, update: Update, origin: Origin, step: Parts) -> Move:
        raise NotImplementedError


def _why_no_step(update: Update, model: QuadraticModel, step: th.Tensor | None) -> str:
    if not model.gradient.any():
        return "zero gradient"
    if not update.target_kl:
        return "zero radius"
    return "no positive curvature" if step is None else "every trial step rejected"
