"""What the three algorithms share."""

from sb3_trust.base.algorithm import TrustRegionAlgorithm

__all__ = ["TrustRegionAlgorithm"]
