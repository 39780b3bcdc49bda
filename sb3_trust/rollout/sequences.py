"""The rollout of a recurrent policy: samples come in sequences."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_trust.rollout.data import Batch, Rollout

States = tuple[th.Tensor, th.Tensor]


@dataclass(eq=False)
class Sequences(Rollout):
    """A sequence is an array of the rows of one episode in one environment, in time order.

    One that is longer than a chunk is cut. ``following`` tells a network where to carry its state across a cut.
    """

    n_envs: int
    starts: np.ndarray
    """Whether each row begins an episode."""
    states: dict[str, tuple[np.ndarray, np.ndarray]]
    """For "pi" and "vf", the hidden and cell states that were collected, as (step, layer, environment, unit)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        lines = np.arange(self.size).reshape(-1, self.n_envs).T
        self._episodes = [
            episode for line in lines for episode in np.split(line, np.flatnonzero(self.starts[line[1:]]) + 1)
        ]
        self._next = np.full(self.size, -1)
        for episode in self._episodes:
            self._next[episode[:-1]] = episode[1:]
        self._cuts: dict[int, int] = {}
        """From the first row of each piece that ``chunks`` cut off an episode, to the length of the piece before it."""

    def first_states(self, network: str, batch: Batch) -> States:
        """The LSTM state with which each sequence's first row was collected, as (layer, sequence, unit)."""
        first = batch.inputs[:, 0]
        step, env = np.divmod(first, self.n_envs)
        hidden, cell = (
            th.as_tensor(stored[step, :, env] * ~self.starts[first, None, None], device=self.device)
            for stored in self.states[network]
        )
        return hidden.swapaxes(0, 1).contiguous(), cell.swapaxes(0, 1).contiguous()

    def following(self, batch: Batch) -> int | None:
        """If ``batch`` is a piece that ends where ``chunks`` cut an episode, the row that comes next."""
        row = int(self._next[batch.inputs[0, -1]])
        return row if batch.inputs.shape == (1, self._cuts.get(row)) else None

    def _pad(self, sequences: list[np.ndarray]) -> Batch:
        lengths = np.array([len(sequence) for sequence in sequences])
        real = np.arange(lengths.max()) < lengths[:, None]
        rows = np.concatenate(sequences)
        inputs = np.full(real.shape, rows[0])
        inputs[real] = rows
        on_device = (th.as_tensor(indices, device=self.device) for indices in (rows, np.flatnonzero(real)))
        return Batch(self, next(on_device), inputs, next(on_device))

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

    def probe(self, count: int) -> Batch:
        return self._pad([max(self._episodes, key=len)[:count]])

    def survey(self, chunk: int, count: int) -> list[Batch]:
        return self._pack(self._pieces(min(chunk, _MINIBATCH_HORIZON))[:: math.ceil(self.size / count)], chunk)

    def chunks(self, chunk: int) -> list[Batch]:
        self._cuts = {row: chunk for episode in self._episodes for row in episode[chunk::chunk].tolist()}
        return self._pack(self._pieces(chunk), chunk)

    def subsample(self, chunk: int, factor: int) -> list[Batch]:
        pieces = self._shuffled(chunk)
        enough = np.searchsorted(np.cumsum([len(piece) for piece in pieces]), self.size / factor) + 1
        return self._pack(pieces[:enough], chunk)

    def _epoch(self, chunk: int, size: int) -> Iterator[list[Batch]]:
        # The count depends on no episode length, so that all processes take the same number of steps.
        pieces, count = self._shuffled(min(size, chunk, _MINIBATCH_HORIZON)), math.ceil(self.size / size)
        for index in range(count):
            yield self._pack(pieces[index::count], chunk)


_MINIBATCH_HORIZON = 64
"""How far back a minibatch's gradient goes. Several short sequences run faster than a long one, and mix better."""
