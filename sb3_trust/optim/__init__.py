"""Trust-region numerics on callables and tensors. Nothing here knows about SB3."""

from sb3_trust.optim.cg import Solution, conjugate_gradient
from sb3_trust.optim.constrained import constrained_step
from sb3_trust.optim.controller import coefficient_factor, scale_within
from sb3_trust.optim.line_search import Search, backtrack

__all__ = [
    "Search",
    "Solution",
    "backtrack",
    "coefficient_factor",
    "conjugate_gradient",
    "constrained_step",
    "scale_within",
]
