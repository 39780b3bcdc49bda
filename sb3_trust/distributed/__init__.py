"""Training one model in several processes."""

from sb3_trust.distributed.world import World, join, select_gpu

__all__ = ["World", "join", "select_gpu"]
