"""Train several algorithms on several environments and seeds, and report how they did."""

from sb3_trust.extras import needs_extra

with needs_extra("compare"):
    from sb3_trust.compare.checks import CompareError
    from sb3_trust.compare.comparison import compare, report
    from sb3_trust.compare.document import Comparison
    from sb3_trust.compare.store import export, load

__all__ = ["CompareError", "Comparison", "compare", "export", "load", "report"]
