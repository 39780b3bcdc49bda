"""Trust-region methods for Stable-Baselines3."""

from sb3_trust.adaptive_kl_ppo import AdaptiveKLPPO
from sb3_trust.npg import NPG
from sb3_trust.trpo import TRPO

__all__ = ["NPG", "TRPO", "AdaptiveKLPPO"]
