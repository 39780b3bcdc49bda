"""Train several algorithms on several environments and seeds, and report how they did."""

from sb3_trust.extras import needs_extra

with needs_extra("compare"):
    from sb3_trust.compare.comparison import Comparison, compare
    from sb3_trust.compare.plan import CompareError

__all__ = ["CompareError", "Comparison", "compare"]
