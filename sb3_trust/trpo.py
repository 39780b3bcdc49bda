"""Trust region policy optimization."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from sb3_trust import arguments as rules
from sb3_trust.natural_gradient import NaturalGradientAlgorithm
from sb3_trust.networks.parameters import Checkpoint, Parts
from sb3_trust.step.region import Ceilings, Move, Position, TrustRegion


@rules.declared
@dataclass(eq=False, repr=False)
class TRPO(NaturalGradientAlgorithm):
    """Trust region policy optimization (Schulman et al., 2015).

    The natural-gradient step is scaled to the radius, and then shrunk until the objective improves and the measured
    KL is at most ``target_kl``. If no trial passes, the policy stays as it was.
    """

    _: KW_ONLY
    line_search_shrinking_factor: Annotated[
        float, rules.OPEN_UNIT, "What a rejected step is multiplied by; 0.5 tries s, s/2, s/4 and so on."
    ] = 0.8
    line_search_max_iter: Annotated[int, rules.integer(1), "The most trial steps in one update."] = 20

    def _search(
        self, region: TrustRegion, origin: Checkpoint, step: Parts, ceilings: Ceilings, must_gain: bool
    ) -> Move:
        def accepts(position: Position) -> bool:
            gains = position.objective > region.start.objective
            return position.within(region.radius, ceilings) and (gains or not must_gain)

        return region.search(origin, step, accepts, self.line_search_shrinking_factor, self.line_search_max_iter)
