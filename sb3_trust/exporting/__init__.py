"""Writing a policy's deterministic action to a file that runs without SB3."""

from sb3_trust.exporting.formats import export

__all__ = ["export"]
