"""Critics: their loss, their fit, and the advantages that they give."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_trust.distributed.world import World
from sb3_trust.networks.network import Network
from sb3_trust.networks.parameters import Parts
from sb3_trust.rollout.data import Batch, Rollout, leaves
from sb3_trust.rollout.replay import Replay
from sb3_trust.rollout.sums import discounted_sums
from sb3_trust.scaling.coordinates import Coordinates
from sb3_trust.scaling.layers import is_head
from sb3_trust.step.descent import descend

TRACE = 0.97
"""The λ of a critic's own targets, when it is fitted on several rollouts."""
OUTLIER = 1.0
"""Where values have a unit, an error of over this many counts only as this many: the loss is Huber's."""


class ValueLoss:
    """coef·((V − target) / unit)², with V kept within ``clip`` of the collected value if that is given."""

    def __init__(
        self, network: Network, targets: th.Tensor, unit: float | None, coef: float = 1.0, clip: float | None = None
    ) -> None:
        self._network, self._targets, self._coef, self._clip = network, targets, coef, clip
        self.unit, self.largest = (1.0, math.inf) if unit is None else (unit, OUTLIER)
        # Summed in place: small tensors kept between a CNN's large ones would stop their memory from being reused.
        self._squares, self._count = targets.new_zeros((), dtype=th.float64), 0

    def add_gradient(self, batch: Batch, scale: float, into: Parts) -> None:
        if batch.earlier:
            return
        forward = self._network.critic(batch, into)
        values, targets, largest = forward.outputs.view(-1), batch.take(self._targets), self.largest * self.unit
        slope = error = values - targets
        if self._clip is not None:
            old = batch.take(batch.rollout.columns["values"])
            error = old + (values - old).clamp(-self._clip, self._clip) - targets
            slope = error * ((values - old).abs() <= self._clip)
        self._squares += error.double().square_().sum()
        self._count += len(error)
        forward.pull(slope.clamp(-largest, largest).mul_(2 * self._coef * scale / self.unit**2).view(-1, 1), into)

    def mean(self, rollout: Rollout, world: World) -> float:
        """The squared error over all minibatches, in the reward's units. With no fit, that of the collected values."""
        if self._count:
            return float(world.mean(self._squares / self._count))
        return float(world.mean((rollout.newest("values") - rollout.newest("returns")).double().square().mean()))


class Critic(NamedTuple):
    """The network that predicts the sum of the rewards with this name, and the scales that it learns in."""

    name: str
    network: Network
    coordinates: Coordinates = Coordinates()
    unit: float | None = None
    rescaled: bool = False
    """Whether its values have changed since the last fit."""

    def fit(self, rollout: Rollout, targets: th.Tensor, minibatches: Iterable[list[Batch]], world: World) -> float:
        """Step the parameters that are the critic's alone towards ``targets``, and return the value loss."""
        loss, network = ValueLoss(self.network, targets, self.unit), self.network
        losses = {"value loss": loss.add_gradient}
        descend(network, network.critic_parameters, losses, minibatches, self.coordinates, 2 * loss.largest, world)
        return loss.mean(rollout, world)

    def free_bias(self) -> th.Tensor | None:
        """The value head's bias, if it is the critic's own and may learn."""
        policy = self.network.policy
        head, learns = getattr(policy, "value_net", None), any(group["lr"] for group in policy.optimizer.param_groups)
        return head.bias if learns and is_head(head) and head.bias in set(self.network.critic_parameters) else None  # type: ignore[union-attr]

    def values(self, rollout: Rollout, start: int = 0) -> np.ndarray:
        """Of all the rollout's observations from this row on."""
        batches = rollout.cut(np.arange(start, len(leaves(rollout.observations)[0])), self.network.chunk)
        return th.cat([self.network.values(batch) for batch in batches]).cpu().numpy().ravel()


class Estimate(NamedTuple):
    """For every row of a replay."""

    advantages: th.Tensor
    values: th.Tensor
    loss: float


def estimate(
    critic: Critic,
    replay: Replay,
    rollout: Rollout,
    ratios: np.ndarray,
    gamma: float,
    gae_lambda: float,
    epochs: int,
    batch_size: int,
    world: World,
) -> Estimate:
    """Fit the critic on the replay, and only then compute the advantages.

    ``ratios`` are π_old / μ, where μ drew the action. The targets are V-trace's (Espeholt et al., 2018): a sum of TD
    errors that is cut short wherever π_old would now act otherwise. The advantages are GAE's, cut short likewise.
    """
    name, cuts, goes_on = critic.name, np.minimum(ratios, 1), gamma * ~replay.arrays["dones"]
    known = 0 if critic.rescaled else rollout.first
    values = np.concatenate([replay.notes[name].ravel() if known else [], critic.values(rollout, known)])
    traces = max(TRACE, gae_lambda) * cuts * goes_on
    corrections = discounted_sums(cuts * replay.errors(replay.rewards[name], values, gamma), traces)
    bias = critic.free_bias() if epochs else None
    if critic.unit and bias is not None:
        # At a long horizon, targets follow the values' common level so closely that a fit would barely move it.
        # How much each correction falls when every value rises by 1.
        lost = discounted_sums(cuts * np.where(replay.terminated, 1, 1 - gamma), traces)
        recent, largest = np.arange(len(cuts), dtype=float) + 1, 5 * critic.unit
        sums = th.tensor(
            [(recent @ x).sum() / recent.sum() / cuts.shape[1] for x in (corrections.clip(-largest, largest), lost)]
        )
        error, sensitivity = world.mean(sums).tolist()
        shift = error / sensitivity if sensitivity > 1e-3 else 0.0  # With no discount and no end, there is no level.
        bias += shift
        values, corrections = values + shift, corrections - shift * lost
    targets = _column(values[: cuts.size] + corrections.ravel(), rollout)
    loss = critic.fit(rollout, targets, _recent_minibatches(rollout, critic.network.chunk, batch_size, epochs), world)

    values = critic.values(rollout)
    replay.notes[name] = values[: cuts.size].reshape(cuts.shape)
    errors = replay.errors(replay.rewards[name], values, gamma)
    if bias is not None:  # What is left of an error in the level would count more, the further an episode goes on.
        errors -= float(
            world.mean(th.tensor(np.average(errors[replay.first // 2 :], weights=cuts[replay.first // 2 :] + 1e-9)))
        )
    advantages = discounted_sums(errors, gae_lambda * goes_on * np.roll(cuts, -1, axis=0))
    return Estimate(_column(advantages, rollout), _column(replay.notes[name], rollout), loss)


def _column(array: np.ndarray, rollout: Rollout) -> th.Tensor:
    return th.as_tensor(array.ravel(), dtype=th.float32, device=rollout.device)


def _recent_minibatches(rollout: Rollout, chunk: int, size: int, epochs: int) -> Iterator[list[Batch]]:
    """As many as epochs over the newest rollout would have. A row's chance rises in step with its position."""
    count = math.ceil(rollout.size / size)
    draws = th.rand(epochs * count, rollout.size // count, dtype=th.float64).sqrt_().mul_(len(rollout.actions)).long()
    return (rollout.cut(rows, chunk) for rows in draws.numpy())
