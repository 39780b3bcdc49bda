"""Independent samples, and batches of them."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch as th

Observations = np.ndarray | dict[str, np.ndarray]

DEVICE_BYTES = 4 << 30
"""Observations up to this size are copied to a GPU once. Larger ones go a batch at a time."""


def map_observations(function: Any, *items: Any) -> Any:
    """``function`` of some arrays, or of each entry of some dicts."""
    if isinstance(items[0], dict):
        return {key: function(*[item[key] for item in items]) for key in items[0]}
    return function(*items)


def leaves(observations: Any) -> list[Any]:
    return list(observations.values()) if isinstance(observations, dict) else [observations]


def spread_out(count: int, total: int) -> np.ndarray:
    """About ``count`` of ``total`` positions, in order, without drawing a random number.

    They are steps of the golden ratio: a fixed stride could meet only some environments, or one column of an image.
    """
    if count >= total:
        return np.arange(total)
    return np.unique((np.arange(count) * 0.6180339887 % 1 * total).astype(np.int64))


class Batch(NamedTuple):
    rollout: Any
    rows: th.Tensor
    """The samples that it stands for."""
    inputs: np.ndarray
    """The rows that the policy is given. For sequences, a padded matrix of (sequence, time)."""
    real: th.Tensor | None = None
    """The positions of ``rows`` in the flattened ``inputs``, if there is padding."""
    earlier: bool = False
    """Whether its samples are reused from earlier rollouts."""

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
    """A row for each sample, one step after another. The newest rollout's ``size`` rows start at ``first``."""

    observations: Observations
    actions: th.Tensor
    masks: th.Tensor | None
    columns: dict[str, th.Tensor]
    """A number for each sample, by name: advantages, returns, and the values that were collected."""
    _: KW_ONLY
    first: int = 0
    """How many rows of earlier rollouts come before the newest."""
    reused: int = 0
    """How many of those, counting back from ``first``, the actor learns from."""

    def __post_init__(self) -> None:
        self.size, self.device = len(self.actions) - self.first, self.actions.device

    def newest(self, name: str) -> th.Tensor:
        return self.columns[name][self.first :]

    @cached_property
    def on_device(self) -> Any:
        """The observations on a GPU, if they fit."""
        if self.device.type == "cpu" or sum(array.nbytes for array in leaves(self.observations)) > DEVICE_BYTES:
            return None
        return map_observations(lambda array: th.as_tensor(array, device=self.device), self.observations)

    @cached_property
    def seed(self) -> int:
        """A number that differs from one rollout to the next, and takes nothing from any generator."""
        return zlib.crc32(self.newest("values").cpu().numpy().tobytes())

    def cut(self, rows: np.ndarray, chunk: int, earlier: bool = False) -> list[Batch]:
        """These rows, in batches of at most ``chunk``."""
        parts = [rows] if len(rows) <= chunk else np.array_split(rows, math.ceil(len(rows) / chunk))
        return [Batch(self, self._indices(part), part, None, earlier) for part in parts if len(part)]

    def _indices(self, rows: np.ndarray) -> th.Tensor:
        return th.as_tensor(rows).to(self.device, non_blocking=True)

    def probe(self, count: int) -> Batch:
        """At most ``count`` samples in one batch, to try the policy on."""
        return self.survey(count, count)[0]

    def survey(self, chunk: int, count: int) -> list[Batch]:
        """About ``count`` samples from all over the newest rollout, in batches of at most ``chunk`` inputs."""
        return self.cut(self.first + spread_out(count, self.size), chunk)

    def chunks(self, chunk: int) -> list[Batch]:
        """The whole of the newest rollout, in batches of at most ``chunk`` inputs."""
        return self.cut(np.arange(self.first, self.first + self.size), chunk)

    def reused_chunks(self, chunk: int) -> list[Batch]:
        return self.cut(np.arange(self.first - self.reused, self.first), chunk, earlier=True)

    def subsample(self, chunk: int, factor: int) -> list[Batch]:
        """As many random samples as make ``1 / factor`` of the newest rollout, from the earlier ones too."""
        return self.cut(th.randperm(self.first + self.size).numpy()[: self.size : factor].copy(), chunk)

    def minibatches(self, chunk: int, size: int, epochs: int) -> Iterator[list[Batch]]:
        """Each shuffled epoch has ``ceil(self.size / size)`` minibatches of nearly equal size, cut into chunks."""
        for _ in range(epochs):
            yield from self._epoch(chunk, size)

    def _epoch(self, chunk: int, size: int) -> Iterator[list[Batch]]:
        count = math.ceil(self.size / size)
        newest = np.array_split(self.first + th.randperm(self.size).numpy(), count)
        reused = np.array_split(self.first - 1 - th.randperm(self.reused).numpy(), count)
        for own, earlier in zip(newest, reused, strict=True):
            yield self.cut(own, chunk) + self.cut(earlier, chunk, earlier=True)
