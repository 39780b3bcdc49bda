"""A full rollout buffer as flat samples, cut into batches on which the policy can be called."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.utils import obs_as_tensor

from sb3_trust.finite import require_finite
from sb3_trust.stock import is_stock
from sb3_trust.switches import same_noise

Observations = np.ndarray | dict[str, np.ndarray]

_FIELDS = ("observations", "actions", "advantages", "returns", "action_masks")


class Batch(NamedTuple):
    rows: th.Tensor
    """The samples that it stands for."""
    inputs: np.ndarray
    """The rows that the policy is given. For sequences, a padded matrix of (sequence, time)."""
    real: th.Tensor | None = None
    """Which flattened ``inputs`` are not padding."""

    def unpadded(self, results: th.Tensor) -> th.Tensor:
        return results if self.real is None else results[self.real]


def map_observations(function: Any, observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: function(value) for key, value in observations.items()}
    return function(observations)


def check_buffer(buffer: RolloutBuffer) -> None:
    """Raise a ValueError at the first value that is not finite, looking at causes before their effects."""

    def by_step(array: np.ndarray) -> np.ndarray:
        if not buffer.generator_ready:
            return array
        return array.reshape(buffer.n_envs, buffer.buffer_size, *array.shape[1:]).swapaxes(0, 1)

    require_finite("observation", map_observations(by_step, buffer.observations))
    require_finite("reward", buffer.rewards)
    for name in ("action", "value", "advantage", "return"):
        require_finite(name, by_step(getattr(buffer, f"{name}s")))


class Samples:
    """Independent samples. The large arrays are views of the buffer's, and reach the device a batch at a time."""

    def __init__(self, policy: Any, buffer: RolloutBuffer) -> None:
        self.policy = policy
        self.device: th.device = policy.device
        self.size = buffer.buffer_size * buffer.n_envs
        fields = self._read(buffer)
        self._observations: Observations = fields["observations"]
        self._masks: np.ndarray | None = fields.get("action_masks")
        self.actions = th.as_tensor(fields["actions"], device=self.device)
        self.old_values, self.advantages, self.returns = (
            th.as_tensor(fields[name], dtype=th.float32, device=self.device).flatten()
            for name in ("old_values", "advantages", "returns")
        )

    def _read(self, buffer: RolloutBuffer) -> dict[str, Any]:
        if not is_stock(buffer, "get", "_get_samples"):
            return self._read_custom(buffer)
        # A call to get() leaves the arrays flattened, one environment after another.
        leading = 1 if buffer.generator_ready else 2
        fields = {
            name: map_observations(
                lambda array: array.reshape(self.size, *array.shape[leading:]), getattr(buffer, name)
            )
            for name in ("values", *_FIELDS)
            if hasattr(buffer, name)
        }
        return fields | {"old_values": fields["values"]}

    def _read_custom(self, buffer: RolloutBuffer) -> dict[str, Any]:
        fields = next(buffer.get(None))._asdict()
        self.size = len(fields["actions"])
        used = fields.keys() & {"old_values", *_FIELDS}
        return {name: map_observations(lambda tensor: tensor.cpu().numpy(), fields[name]) for name in used}

    def observations(self, batch: Batch) -> Observations:
        return map_observations(lambda array: array.take(batch.inputs.ravel(), axis=0), self._observations)

    def tensors(self, batch: Batch) -> Any:
        return obs_as_tensor(self.observations(batch), self.device)

    def masks(self, batch: Batch) -> th.Tensor | None:
        if self._masks is None:
            return None
        return th.as_tensor(self._masks.take(batch.inputs, axis=0) != 0, device=self.device)

    def _mask_argument(self, batch: Batch) -> dict[str, Any]:
        return {} if self._masks is None else {"action_masks": self.masks(batch)}

    def _actions(self, batch: Batch) -> th.Tensor:
        actions = self.actions[batch.rows].float()
        return actions.long().flatten() if self.policy.action_space.shape == () else actions

    def evaluate_actions(self, batch: Batch) -> tuple[th.Tensor, th.Tensor]:
        """The policy's own values and log-probabilities."""
        return self.policy.evaluate_actions(self.tensors(batch), self._actions(batch), **self._mask_argument(batch))[:2]

    def distribution(self, batch: Batch) -> Distribution:
        inherited = is_stock(self.policy, "get_distribution") or not hasattr(self.policy, "get_distribution")
        if inherited and not is_stock(self.policy, "evaluate_actions"):
            # Written for PPO, which never calls get_distribution: the inherited one may not be what acts.
            self.evaluate_actions(batch)
            return self.policy.action_dist
        return self.policy.get_distribution(self.tensors(batch), **self._mask_argument(batch))

    def check_distribution(self, batch: Batch) -> None:
        """A KL of any distribution but the one that scores the actions would be false."""
        if is_stock(self.policy, "evaluate_actions") and is_stock(self.policy, "get_distribution"):
            return
        with same_noise(0):
            expected = self.evaluate_actions(batch)[1].flatten()
        try:
            with same_noise(0):
                found = self.distribution(batch).log_prob(self._actions(batch)).flatten()
            th.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        except (AssertionError, AttributeError, RuntimeError) as error:
            raise ValueError(
                f"{type(self.policy).__name__}.evaluate_actions does not use the distribution that the policy exposes, "
                "so its KL cannot be measured. Give the policy a get_distribution(obs) that returns the one it acts by."
            ) from error

    def values(self, batch: Batch) -> th.Tensor:
        return self.policy.predict_values(self.tensors(batch))

    def batch(self, rows: np.ndarray) -> Batch:
        return Batch(th.as_tensor(rows, device=self.device), rows)

    def _cut(self, rows: np.ndarray, chunk: int) -> list[Batch]:
        if len(rows) <= chunk:
            return [self.batch(rows)]
        return [self.batch(part) for part in np.array_split(rows, math.ceil(len(rows) / chunk))]

    def spread(self, count: int) -> Batch:
        """At most ``count`` samples from all over the rollout, to try the policy on."""
        return self.batch(np.linspace(0, self.size - 1, min(count, self.size)).astype(np.int64))

    def chunks(self, chunk: int) -> list[Batch]:
        """The whole rollout, in batches of at most ``chunk`` inputs."""
        return self._cut(np.arange(self.size), chunk)

    def subsample(self, chunk: int, factor: int) -> list[Batch]:
        """A random ``1 / factor`` of the rollout, in batches of at most ``chunk`` inputs."""
        return self._cut(th.randperm(self.size).numpy()[::factor].copy(), chunk)

    def minibatches(self, chunk: int, size: int) -> Iterator[list[Batch]]:
        """One shuffled epoch: ``ceil(self.size / size)`` minibatches of nearly equal size, each cut into chunks."""
        for rows in np.array_split(th.randperm(self.size).numpy(), math.ceil(self.size / size)):
            yield self._cut(rows, chunk)
