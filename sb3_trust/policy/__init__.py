"""An SB3 policy and its rollout, as the maths sees them."""
