"""Our algorithms in RL Zoo. Call ``register()`` before the Zoo's own entry points."""

from sb3_trust.extras import needs_extra

with needs_extra("zoo"):
    from sb3_trust.zoo.registration import register

__all__ = ["register"]
