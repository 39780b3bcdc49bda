"""Filling SB3's rollout buffer."""
