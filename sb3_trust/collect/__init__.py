"""Acting: filling SB3's rollout buffer, and ``predict``."""
