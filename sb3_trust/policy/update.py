"""One update's view of the policy, and what every algorithm does before and after its own step."""

import math
from typing import Any

from sb3_trust.policy import running_statistics
from sb3_trust.policy.coordinates import Coordinates
from sb3_trust.policy.descent import ValueLoss, descend
from sb3_trust.policy.outgrown import Outgrown
from sb3_trust.policy.parameters import Origin, state_tensors
from sb3_trust.policy.region import TrustRegion, moments
from sb3_trust.policy.standardize import Standardization

PREPARATION_SHARE = 0.25
"""The share of the radius that rescaled initial weights and running statistics may use."""


class Update:
    def __init__(self, region: TrustRegion, target_kl: float) -> None:
        self.region, self.target_kl = region, target_kl
        self.coordinates, self.value_unit = Coordinates([]), 1.0
        critic = set(region.network.critic_parameters)
        self._collected = Origin(tensor for tensor in state_tensors(region.samples.policy) if tensor not in critic)

    def standardize(self, statistics: dict[str, Any], untouched: bool) -> dict[str, Any]:
        """Work in standard coordinates, starting ``untouched`` weights afresh in them. Returns the new statistics."""
        standardization = Standardization(self.region, statistics)
        self.coordinates, self.value_unit = standardization.coordinates, standardization.value_unit
        if untouched:
            standardization.restart_critic()
            with self.region.confined(self.region.network.actor_parameters, PREPARATION_SHARE * self.target_kl):
                standardization.restart_actor()
        elif standardization.outgrown:
            self._shrink(standardization.outgrown)
        return standardization.statistics

    def _shrink(self, outgrown: Outgrown) -> None:
        """Halve outgrown weights for as long as the radius allows. Later updates go on from there."""
        for parameters in (self.region.network.critic_parameters, self.region.network.actor_parameters):
            while step := outgrown.halving(parameters):
                if self.region.limit(Origin(step), step, PREPARATION_SHARE * self.target_kl).fraction < 1:
                    break

    def refresh_running_statistics(self) -> None:
        running_statistics.refresh(self.region, PREPARATION_SHARE * self.target_kl)

    def max_kl(self, factor: float) -> float:
        """``factor`` radii. An infinite factor is no limit, even where a schedule has brought the radius to 0."""
        return factor * self.target_kl if factor < math.inf else math.inf

    def stay(self) -> None:
        """Take no step: put the actor back exactly as it collected."""
        self._collected.restore()
        self.region.measure()

    def fit_critic(self, epochs: int, batch_size: int, max_kl: float) -> float:
        """Fit the parameters that are the critic's alone, and return the value loss.

        The fit is measured like any move, since an actor can read the critic's weights behind a ``detach``.
        """
        parameters, loss = self.region.network.critic_parameters, ValueLoss(self.region, self.value_unit)
        with self.region.confined(parameters, max_kl):
            descend(self.region, self.coordinates, parameters, [loss], epochs, batch_size)
        return loss.mean()

    def report(self) -> dict[str, Any]:
        """What every algorithm logs under ``train/``."""
        samples, world, position = self.region.samples, self.region.world, self.region.position
        variance, error = (moments(x, world)[1] for x in (samples.returns, samples.returns - samples.old_values))
        return {
            "target_kl": self.target_kl,
            "kl_divergence_loss": position.kl,
            "max_state_kl": position.max_state_kl,
            "approx_kl": position.approx_kl,
            "effective_sample_size": position.effective_samples,
            "policy_objective": position.surrogate,
            "policy_gradient_loss": -position.surrogate,
            "entropy": position.entropy,
            "entropy_loss": -position.entropy,
            "explained_variance": 1 - error / variance if variance else math.nan,
        }
