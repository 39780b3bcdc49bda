"""The rollout of a recurrent policy: samples come in sequences, and the network runs through time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution

from sb3_trust.policy.samples import Batch, Samples
from sb3_trust.stock import is_stock

States = tuple[th.Tensor, th.Tensor]


class Sequences(Samples):
    """A sequence is an array of the rows of one episode in one environment, in time order.

    One that is longer than a chunk is cut. Gradients stop at the cut but the state does not: each piece starts from
    the state in which the piece before it ended, so a pass over ``chunks`` replays the whole episode.
    """

    def __init__(self, policy: Any, buffer: Any) -> None:
        if not is_stock(buffer, "get", "_get_samples"):
            raise ValueError("A recurrent policy's rollout_buffer_class cannot override get() or _get_samples().")
        super().__init__(policy, buffer)
        steps, envs = buffer.buffer_size, buffer.n_envs
        rows = np.arange(self.size)
        by_env = rows.reshape(envs, steps) if buffer.generator_ready else rows.reshape(steps, envs).T
        self._starts = buffer.episode_starts.reshape(-1) != 0
        self._episodes = [
            episode for line in by_env for episode in np.split(line, np.flatnonzero(self._starts[line[1:]]) + 1)
        ]
        self._next = np.full(self.size, -1)
        for episode in self._episodes:
            self._next[episode[:-1]] = episode[1:]
        self._buffer = buffer
        self._carried: dict[int, States] = {}
        self._cuts: dict[int, int] = {}
        """From the first row of each piece that ``chunks`` cut off an episode, to the length of the piece before it."""

    def _stored(self, network: str, first: np.ndarray) -> States:
        """The LSTM state with which each of these rows was collected, as (layer, sequence, unit)."""
        states = []
        for kind in ("hidden", "cell"):
            stored = getattr(self._buffer, f"{kind}_states_{network}")
            envs = self._buffer.n_envs
            picked = stored[first] if self._buffer.generator_ready else stored[first // envs, :, first % envs]
            picked[self._starts[first]] = 0
            states.append(th.as_tensor(picked, device=self.device).swapaxes(0, 1).contiguous())
        return states[0], states[1]

    def _call(self, method: Any, batch: Batch, states: States) -> Any:
        # With no episode start inside a sequence, sb3-contrib makes one LSTM call instead of one per step.
        return method(self.tensors(batch), states, th.zeros(batch.inputs.size, device=self.device))

    def distribution(self, batch: Batch) -> Distribution:
        first = batch.inputs[:, 0]
        states = self._stored("pi", first)
        for position, row in enumerate(first.tolist()):
            if row in self._carried:
                states[0][:, position], states[1][:, position] = self._carried[row]
        distribution, (hidden, cell) = self._call(self.policy.get_distribution, batch, states)
        following = int(self._next[batch.inputs[0, -1]])
        if batch.inputs.shape == (1, self._cuts.get(following)):
            self._carried[following] = hidden[:, 0].detach(), cell[:, 0].detach()
        return distribution

    def check_distribution(self, batch: Batch) -> None:
        """RecurrentPPO's ``predict`` goes through ``get_distribution``, so a recurrent policy keeps that true."""

    def values(self, batch: Batch) -> th.Tensor:
        return self._call(self.policy.predict_values, batch, self._stored("vf", batch.inputs[:, 0]))

    def _pad(self, sequences: list[np.ndarray]) -> Batch:
        lengths = np.array([len(sequence) for sequence in sequences])
        real = np.arange(lengths.max()) < lengths[:, None]
        rows = np.concatenate(sequences)
        inputs = np.full(real.shape, rows[0])
        inputs[real] = rows
        return Batch(th.as_tensor(rows, device=self.device), inputs, th.as_tensor(real.ravel(), device=self.device))

    def _pack(self, sequences: list[np.ndarray], chunk: int) -> list[Batch]:
        """Batches of similar lengths. The sort is stable, so the pieces of a cut episode stay in order."""
        groups: list[list[np.ndarray]] = []
        real = 0
        for sequence in sorted(sequences, key=len, reverse=True):
            padded = (len(groups[-1]) + 1) * len(groups[-1][0]) if groups else math.inf
            real += len(sequence)
            if padded > min(chunk, 2 * real):
                groups.append([])
                real = len(sequence)
            groups[-1].append(sequence)
        return [self._pad(group) for group in groups]

    def _pieces(self, length: int) -> list[np.ndarray]:
        return [
            episode[start : start + length] for episode in self._episodes for start in range(0, len(episode), length)
        ]

    def _shuffled(self, length: int) -> list[np.ndarray]:
        pieces = self._pieces(length)
        return [pieces[index] for index in th.randperm(len(pieces)).tolist()]

    def spread(self, count: int) -> Batch:
        return self._pad([max(self._episodes, key=len)[:count]])

    def chunks(self, chunk: int) -> list[Batch]:
        self._cuts = {row: chunk for episode in self._episodes for row in episode[chunk::chunk].tolist()}
        return self._pack(self._pieces(chunk), chunk)

    def subsample(self, chunk: int, factor: int) -> list[Batch]:
        pieces = self._shuffled(chunk)
        enough = np.searchsorted(np.cumsum([len(piece) for piece in pieces]), self.size / factor) + 1
        return self._pack(pieces[:enough], chunk)

    def minibatches(self, chunk: int, size: int) -> Iterator[list[Batch]]:
        # The count depends on no episode length, so that all processes take the same number of steps.
        pieces, count = self._shuffled(min(size, chunk, _MINIBATCH_HORIZON)), math.ceil(self.size / size)
        for index in range(count):
            yield self._pack(pieces[index::count], chunk)


_MINIBATCH_HORIZON = 64
"""How far back a minibatch's gradient goes. Several short sequences run faster than a long one, and mix better."""
