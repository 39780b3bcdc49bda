"""Independent samples, and batches of them."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch as th

Observations = np.ndarray | dict[str, np.ndarray]

DEVICE_BYTES = 4 << 30
"""Observations up to this size are copied to a GPU once. Larger ones go a batch at a time."""


def map_observations(function: Any, observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: function(value) for key, value in observations.items()}
    return function(observations)


def leaves(observations: Any) -> list[Any]:
    return list(observations.values()) if isinstance(observations, dict) else [observations]


class Batch(NamedTuple):
    rollout: Any
    rows: th.Tensor
    """The samples that it stands for."""
    inputs: np.ndarray
    """The rows that the policy is given. For sequences, a padded matrix of (sequence, time)."""
    real: th.Tensor | None = None
    """The positions of ``rows`` in the flattened ``inputs``, if there is padding."""

    def take(self, column: th.Tensor) -> th.Tensor:
        """This batch's part of a tensor with a row for each sample of the rollout."""
        return column.index_select(0, self.rows)

    def padded(self, column: th.Tensor) -> th.Tensor:
        """The same with a row for each input."""
        return self.take(column) if self.real is None else column[th.as_tensor(self.inputs.ravel())]

    def unpadded(self, results: th.Tensor) -> th.Tensor:
        return results if self.real is None else results.index_select(0, self.real)

    def arrays(self) -> Observations:
        """The observations."""
        return map_observations(lambda array: array.take(self.inputs.ravel(), axis=0), self.rollout.observations)

    def tensors(self) -> Any:
        """The observations, on the device."""
        if self.rollout.on_device is not None:
            return map_observations(self.padded, self.rollout.on_device)
        return map_observations(lambda array: th.as_tensor(array, device=self.rows.device), self.arrays())

    def masks(self) -> th.Tensor | None:
        return None if self.rollout.masks is None else self.padded(self.rollout.masks) != 0


@dataclass(eq=False)
class Rollout:
    """A row for each sample. On the CPU, everything is a view of the buffer that it was read from."""

    observations: Observations
    actions: th.Tensor
    masks: th.Tensor | None
    columns: dict[str, th.Tensor]
    """A number for each sample, by name: advantages, returns, and the values that were collected."""

    def __post_init__(self) -> None:
        self.size, self.device = len(self.actions), self.actions.device

    @cached_property
    def on_device(self) -> Any:
        """The observations on a GPU, if they fit."""
        if self.device.type == "cpu" or sum(array.nbytes for array in leaves(self.observations)) > DEVICE_BYTES:
            return None
        return map_observations(lambda array: th.as_tensor(array, device=self.device), self.observations)

    @cached_property
    def seed(self) -> int:
        """A number that differs from one rollout to the next, and takes nothing from any generator."""
        return zlib.crc32(self.columns["returns"].cpu().numpy().tobytes())

    def batch(self, rows: np.ndarray) -> Batch:
        return Batch(self, th.as_tensor(rows, device=self.device), rows)

    def _cut(self, rows: np.ndarray, chunk: int) -> list[Batch]:
        if len(rows) <= chunk:
            return [self.batch(rows)]
        return [self.batch(part) for part in np.array_split(rows, math.ceil(len(rows) / chunk))]

    def probe(self, count: int) -> Batch:
        """At most ``count`` samples in one batch, to try the policy on."""
        return self.survey(count, count)[0]

    def survey(self, chunk: int, count: int) -> list[Batch]:
        """About ``count`` samples from all over the rollout, in batches of at most ``chunk`` inputs."""
        if count >= self.size:
            return self.chunks(chunk)
        # Steps of the golden ratio: a fixed stride could meet only some environments, or one time of day.
        return self._cut(np.unique((np.arange(count) * 0.6180339887 % 1 * self.size).astype(np.int64)), chunk)

    def chunks(self, chunk: int) -> list[Batch]:
        """The whole rollout, in batches of at most ``chunk`` inputs."""
        return self._cut(np.arange(self.size), chunk)

    def subsample(self, chunk: int, factor: int) -> list[Batch]:
        """A random ``1 / factor`` of the rollout, in batches of at most ``chunk`` inputs."""
        return self._cut(th.randperm(self.size).numpy()[::factor].copy(), chunk)

    def minibatches(self, chunk: int, size: int, epochs: int) -> Iterator[list[Batch]]:
        """Each shuffled epoch has ``ceil(self.size / size)`` minibatches of nearly equal size, cut into chunks."""
        for _ in range(epochs):
            yield from self._epoch(chunk, size)

    def _epoch(self, chunk: int, size: int) -> Iterator[list[Batch]]:
        for rows in np.array_split(th.randperm(self.size).numpy(), math.ceil(self.size / size)):
            yield self._cut(rows, chunk)
