"""Lines up the steps of environments that each spend a step on every reset, so that no such step is a sample."""

from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_trust.collect.actors import Situation
from sb3_trust.rollout.data import map_observations
from sb3_trust.vector.infos import Infos, numbers


class Step(NamedTuple):
    """One step of all environments, under the names that SB3's callbacks know."""

    now: Situation
    obs_tensor: Any
    actions: np.ndarray
    values: Any
    log_probs: Any
    lstm_states: Any
    clipped_actions: Any
    outcome: tuple[Any, np.ndarray, np.ndarray, Any]
    """The new observations, rewards, dones and infos."""


class Aligner:
    """Row t of the rollout holds the t-th real step of each environment, and is ready once the slowest has taken it.

    An environment cannot wait for the others. What it does after its last row is left out of the rollout.
    """

    def __init__(self, n_rows: int, resetting: np.ndarray) -> None:
        self.time = 0
        """How many times the environments have been stepped."""
        self._envs, self._spare = np.arange(len(resetting)), n_rows + 1
        self.resetting, self._at = resetting, -resetting.astype(int)
        self.ready = 0
        """How many rows are complete."""
        self._tables: dict[Any, Any] = {}
        self._infos: dict[int, Any] = {}
        self._ends: list[dict[int, Any]] = [{} for _ in range(n_rows)]

    def add(self, step: Step, resetting: np.ndarray) -> None:
        """``resetting`` marks the environments whose episodes ended with this step, and whose next step is a reset."""
        now, idle, at, (new_obs, rewards, dones, infos) = step.now, self.resetting, self._at, step.outcome
        if not self.time:
            first = np.zeros_like(at)
            self._put(first, observations=now.observations, starts=now.starts)
            self._put_states(first, now.lstm_states)
        rows = np.where(idle, self._spare, at)
        self._put(rows, actions=step.actions, rewards=rewards, masks=now.masks, values=step.values)
        self._put(rows, log_probs=step.log_probs, times=np.full(len(at), self.time))
        if step.lstm_states is not None:
            self._put_states(np.minimum(rows + 1, self._spare), step.lstm_states)
        self._infos[self.time] = infos
        for env in dones.nonzero()[0].tolist():
            if 0 <= (row := at[env]) < len(self._ends):
                info = self._ends[row][env] = infos[env]
                if idle[env] and info.get("TimeLimit.truncated"):  # As the wrappers showed it before the reset step.
                    info["terminal_observation"] = map_observations(lambda x, env=env: x[env].copy(), now.observations)
        self._at = at = np.minimum(at + ~resetting, self._spare)
        self._put(np.where(resetting, self._spare, at), observations=new_obs, starts=dones)
        self.time, self.ready, self.resetting = self.time + 1, int(at.min()), resetting

    def row(self, row: int) -> Step:
        """Without ``obs_tensor`` and ``clipped_actions``, which follow from the rest."""
        own, following = self._get(row), self._get(row + 1, "observations", "starts", "states")
        if not row % 16:  # Rows come in order, so older infos are not asked for again.
            oldest = own["times"].min()
            self._infos = {time: infos for time, infos in self._infos.items() if time >= oldest}
        infos = _AlignedInfos(self._infos, own["times"])
        infos.made = self._ends[row]
        now = Situation(own["observations"], own["starts"], self._states(own), own.get("masks"))
        acted = own["actions"], own.get("values"), own.get("log_probs"), self._states(following)
        return Step(now, None, *acted, None, (following["observations"], own["rewards"], following["starts"], infos))

    def _put(self, rows: np.ndarray, **batches: Any) -> None:
        for name, batch in batches.items():
            if batch is None:
                continue
            if name not in self._tables:
                self._tables[name] = map_observations(self._table, batch)
            table = self._tables[name]
            if isinstance(batch, dict):
                for key, array in batch.items():
                    table[key][rows, self._envs] = array
            else:
                table[rows, self._envs] = batch

    def _table(self, batch: Any) -> Any:
        shape = (self._spare + 1, *batch.shape)
        return batch.new_zeros(shape) if isinstance(batch, th.Tensor) else np.zeros(shape, batch.dtype)

    def _get(self, row: int, *names: str) -> dict[str, Any]:
        """This row of the tables with these names, or of all."""
        return {
            name: {key: array[row] for key, array in table.items()} if type(table) is dict else table[row]
            for name, table in self._tables.items()
            if not names or name in names
        }

    def _put_states(self, rows: np.ndarray, states: Any) -> None:
        if states is not None:
            self._states_class = type(states)
            self._put(rows, states=th.stack([*states.pi, *states.vf]).movedim(2, 0))

    def _states(self, row: dict[str, Any]) -> Any:
        if "states" not in row:
            return None
        states = row["states"].movedim(0, 2).contiguous().unbind()
        return self._states_class(states[:2], states[2:])


class _AlignedInfos(Infos):
    """Each environment's info comes from the time at which it took the step."""

    def __init__(self, by_time: dict[int, Any], times: np.ndarray) -> None:
        super().__init__(len(times))
        self._by_time, self._times = by_time, times

    def _make(self, env: int) -> dict[str, Any]:
        return self._by_time[self._times[env]][env]

    def _column(self, key: str) -> np.ndarray:
        times, which = np.unique(self._times, return_inverse=True)
        return np.stack([numbers(self._by_time[time], key) for time in times])[which, np.arange(len(self))]
