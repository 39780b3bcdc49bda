"""The critic's loss, and its fit."""

import contextlib
import math

import torch as th

from sb3_trust.distributed.world import World
from sb3_trust.networks.network import Network
from sb3_trust.networks.parameters import Parts
from sb3_trust.rollout.data import Batch, Rollout
from sb3_trust.scaling.coordinates import Coordinates
from sb3_trust.step.descent import descend
from sb3_trust.step.region import TrustRegion


class ValueLoss:
    """coef·((V − target) / unit)², with V kept within ``clip`` of the collected value if that is given."""

    def __init__(
        self, network: Network, unit: float, coef: float = 1.0, clip: float | None = None, target: str = "returns"
    ) -> None:
        self._network, self._unit, self._coef, self._clip, self._target = network, unit, coef, clip, target
        self._squares: th.Tensor | float = 0.0
        self._count = 0

    def add_gradient(self, batch: Batch, scale: float, into: Parts) -> None:
        forward, columns = self._network.critic(batch, into), batch.rollout.columns
        values, targets = forward.outputs.view(-1), batch.take(columns[self._target])
        slope = error = (values - targets) / self._unit
        if self._clip is not None:
            old = batch.take(columns["values"])
            error = (old + (values - old).clamp(-self._clip, self._clip) - targets) / self._unit
            slope = error * ((values - old).abs() <= self._clip)
        self._squares += error.dot(error)
        self._count += len(error)
        forward.pull(slope.view(-1, 1) * (2 * self._coef * scale / self._unit), into)

    def mean(self, rollout: Rollout, world: World) -> float:
        """The squared error over all minibatches, in the reward's units. With no fit, that of the collected values."""
        if not self._count:
            return float(world.mean((rollout.columns["values"] - rollout.columns[self._target]).square().mean()))
        return float(world.mean(th.as_tensor(self._squares).double() / self._count)) * self._unit**2


def fit_critic(
    region: TrustRegion,
    coordinates: Coordinates,
    unit: float | None,
    epochs: int,
    batch_size: int,
    max_kl: float,
) -> float:
    """Fit the parameters that are the critic's alone to the returns, and return the value loss.

    The fit is measured like any move, since an actor can read the critic's weights behind a ``detach``.
    """
    network, rollout = region.network, region.rollout
    loss, parameters = ValueLoss(network, unit or 1.0), network.critic_parameters
    minibatches = rollout.minibatches(network.chunk, batch_size, epochs)
    # Where values have a unit, a gradient this long is an outlier's, which would fill Adam's memory for a long time.
    max_grad_norm = math.inf if unit is None else 10.0
    with contextlib.nullcontext() if network.critic_is_apart else region.confined(parameters, max_kl):
        descend(
            network,
            parameters,
            {"value loss": loss.add_gradient},
            minibatches,
            coordinates,
            max_grad_norm,
            region.world,
        )
    return loss.mean(rollout, region.world)
