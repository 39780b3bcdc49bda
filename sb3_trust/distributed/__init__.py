"""Training one model in several processes."""

from sb3_trust.distributed.world import World, join, launched

__all__ = ["World", "join", "launched"]
