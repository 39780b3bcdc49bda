"""Trust-region methods for Stable-Baselines3."""

from sb3_trust.adaptive_kl_ppo import AdaptiveKLPPO
from sb3_trust.evaluation import EvalCallback, evaluate_policy
from sb3_trust.exporting import export
from sb3_trust.npg import NPG
from sb3_trust.trpo import TRPO
from sb3_trust.vector.adapter import GymnasiumVecEnv

__all__ = ["NPG", "TRPO", "AdaptiveKLPPO", "EvalCallback", "GymnasiumVecEnv", "evaluate_policy", "export"]
