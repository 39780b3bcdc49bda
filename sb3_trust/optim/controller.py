"""The KL controller of Schulman et al. (2017), "Proximal Policy Optimization Algorithms", section 4."""

BAND = 1.5


def coefficient_factor(kl: float, target_kl: float) -> float:
    """What to multiply a KL penalty by, or to divide a learning rate by. A NaN counts as too far."""
    if kl < target_kl / BAND:
        return 0.5
    return 1.0 if kl <= target_kl * BAND else 2.0


def scale_within(value: float, factor: float, bounds: tuple[float, float]) -> float:
    """``value * factor``, stopped at the bounds. A value that starts outside them can only move towards them."""
    return min(max(value * factor, min(bounds[0], value)), max(bounds[1], value))
