"""Natural policy gradient."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, ClassVar

import torch as th

from sb3_trust import arguments as rules
from sb3_trust.arguments import Auto
from sb3_trust.natural_gradient import NaturalGradientAlgorithm
from sb3_trust.networks.parameters import Checkpoint, Parts
from sb3_trust.optim import coefficient_factor, scale_within
from sb3_trust.step.quadratic import QuadraticModel
from sb3_trust.step.region import Ceilings, Move, TrustRegion
from sb3_trust.step.update import Update

KL_COEF_BOUNDS = (1e-4, 1e6)


@rules.declared
@dataclass(eq=False, repr=False)
class NPG(NaturalGradientAlgorithm):
    """Natural policy gradient (Kakade, 2001): a step along x = F⁻¹g, with no search for improvement."""

    _update_state: ClassVar[tuple[str, ...]] = (*NaturalGradientAlgorithm._update_state, "kl_coef")

    _: KW_ONLY
    step_rule: Annotated[
        str,
        rules.one_of("normalized", "fixed", "adaptive"),
        "'normalized' scales x to `target_kl`; 'fixed' steps by x / `kl_coef`; 'adaptive' also moves `kl_coef` to "
        "meet `target_kl`.",
    ] = "normalized"
    kl_coef: Annotated[float, rules.POSITIVE, "C in the step x / C of the 'fixed' and 'adaptive' rules."] = 1.0
    max_kl_factor: Annotated[
        float | Auto,
        rules.AT_LEAST_ONE,
        "A step whose measured KL is over this many times `target_kl` is shortened; 'fixed' has no such limit. None "
        "is 3, or inf under `textbook`.",
    ] = None

    def _step(self, update: Update, model: QuadraticModel, gradient: th.Tensor, x: th.Tensor) -> th.Tensor | None:
        if self.step_rule == "normalized":
            return super()._step(update, model, gradient, x)
        update.log["kl_coef"] = self.kl_coef
        return x / self.kl_coef if model.curvature(x) > 0 else None

    def _search(
        self, region: TrustRegion, origin: Checkpoint, step: Parts, ceilings: Ceilings, must_gain: bool
    ) -> Move:
        max_kl = math.inf if self.step_rule == "fixed" else region.radii(self.max_kl_factor)
        move = region.limit(origin, step, max_kl, ceilings)
        if self.step_rule == "adaptive":
            factor = coefficient_factor(move.proposed_kl, region.radius)
            self.kl_coef = scale_within(self.kl_coef, factor, KL_COEF_BOUNDS)
        return move
