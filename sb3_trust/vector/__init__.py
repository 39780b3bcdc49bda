"""Gymnasium's vector environments, presented as SB3's VecEnv."""
