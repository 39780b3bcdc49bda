"""The last few rollouts, joined in time."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch as th
from torch.nn.functional import pad

from sb3_trust.rollout.buffers import Collected, as_rows, by_step
from sb3_trust.rollout.data import Rollout, leaves, map_observations
from sb3_trust.rollout.sums import discounted_sums, standardized

MAX_BYTES = 64 << 20
"""Older steps are dropped once their observations and masks pass this size. The newest rollout is always kept."""


@dataclass(frozen=True, eq=False)
class Replay:
    """The arrays in the first three fields have axes (step, environment) first."""

    observations: Any
    arrays: dict[str, np.ndarray]
    """Actions, any masks, dones and truncations."""
    rewards: dict[str, np.ndarray]
    """By the name of the critic that predicts their sum."""
    final_observations: Any
    """Where each truncated episode stopped, in the order of ``truncated.nonzero()``."""
    next_observations: Any
    first: int = 0
    """The first step of the newest rollout."""
    notes: dict[str, np.ndarray] = field(default_factory=dict)
    """What updates have worked out for the steps before ``first``. An update extends these to all steps."""

    @classmethod
    def of(cls, buffer: Any, collected: Collected) -> Replay:
        observations = map_observations(lambda array: by_step(buffer, array), buffer.observations)
        arrays = {x: by_step(buffer, getattr(buffer, x)) for x in ("actions", "action_masks") if hasattr(buffer, x)}
        arrays |= {"dones": collected.dones, "truncated": collected.truncated}
        rewards = {"reward": collected.rewards} | {f"cost {key}": costs for key, costs in collected.costs.items()}

        def stacked(like: np.ndarray, *given: Any) -> np.ndarray:
            return np.array(given, like.dtype).reshape(-1, *like.shape[2:])

        finals = map_observations(stacked, observations, *collected.final_observations)
        return cls(
            observations, arrays, rewards, finals, map_observations(stacked, observations, collected.next_observations)
        )

    @property
    def terminated(self) -> np.ndarray:
        """Where an episode ended for good, and did not just run out of time."""
        return self.arrays["dones"] & ~self.arrays["truncated"]

    def after(self, earlier: Replay | None, rollouts: int) -> Replay:
        """This rollout, behind those that led up to it, as far as makes this many in all."""
        steps = len(self.arrays["dones"])
        step_bytes = sum(array[0].nbytes for array in (*leaves(self.observations), *self.arrays.values()))
        kept = min(rollouts * steps, MAX_BYTES // step_bytes) - steps
        if earlier is None or kept <= 0 or not earlier.notes or earlier.rewards.keys() != self.rewards.keys():
            return self
        earlier = earlier._cut_before(self)
        dropped = int(earlier.arrays["truncated"][:-kept].sum())

        def joined(name: str, part: slice) -> Any:
            return map_observations(
                lambda old, new: np.concatenate([old[part], new]), getattr(earlier, name), getattr(self, name)
            )

        return replace(
            self,
            **{name: joined(name, slice(-kept, None)) for name in ("observations", "arrays", "rewards")},
            final_observations=joined("final_observations", slice(dropped, None)),
            first=min(kept, len(earlier.arrays["dones"])),
            notes={name: note[-kept:] for name, note in earlier.notes.items()},
        )

    def _cut_before(self, later: Replay) -> Replay:
        """An episode that ``later`` does not go on from counts as truncated: its environment took steps in between."""
        pairs = zip(leaves(self.next_observations), leaves(later.observations), strict=True)
        moved = np.any([(last != now[0]).reshape(len(last), -1).any(1) for last, now in pairs], axis=0)
        dones, truncated = self.arrays["dones"].copy(), self.arrays["truncated"].copy()
        if not (cut := moved & ~dones[-1]).any():
            return self
        places = np.concatenate([np.flatnonzero(truncated), truncated[:-1].size + np.flatnonzero(cut)])
        dones[-1, cut] = truncated[-1, cut] = True
        finals = map_observations(
            lambda old, last: np.concatenate([old, last[cut]])[places.argsort()],
            self.final_observations,
            self.next_observations,
        )
        return replace(self, arrays=self.arrays | {"dones": dones, "truncated": truncated}, final_observations=finals)

    def rollout(self, newest: Rollout, actor_rollouts: int) -> Rollout:
        """A row for each step and environment. After them come the observations that only need a value.

        ``newest`` gives the columns, which are 0 for the earlier steps.
        """
        parts = self.observations, self.final_observations, self.next_observations
        observations = map_observations(lambda steps, *ends: np.concatenate([as_rows(steps), *ends]), *parts)
        actions, masks = (
            th.as_tensor(as_rows(self.arrays[name]), device=newest.device) if name in self.arrays else None
            for name in ("actions", "action_masks")
        )
        assert actions is not None
        first = len(actions) - newest.size
        columns = {name: pad(column, (first, 0)) for name, column in newest.columns.items()}
        return Rollout(
            observations, actions, masks, columns, first=first, reused=min(first, (actor_rollouts - 1) * newest.size)
        )

    def note(self, name: str, newest: np.ndarray) -> np.ndarray:
        """Extend a note with a number for each of the newest samples, and return it."""
        own = newest.reshape(-1, self.arrays["dones"].shape[1])
        self.notes[name] = np.concatenate([self.notes[name][: self.first], own]) if self.first else own
        return self.notes[name]

    def outwardness(self, rollout: Rollout) -> np.ndarray:
        """Advantages for leaving the usual observations behind: the coming rise in the distance from their mean.

        They are 0 unless the actions clearly change the observations.
        """
        table = np.hstack([array.reshape(len(array), -1) for array in leaves(rollout.observations)])
        table, goes_on = standardized(table), ~self.arrays["dones"]
        rows, envs = np.flatnonzero(goes_on[:-1]), goes_on.shape[1]
        if len(rows) < 2:
            return np.zeros(goes_on.shape)
        actions, changes = (
            standardized(as_rows(self.arrays["actions"])[rows]),
            standardized(table[rows + envs] - table[rows]),
        )
        if np.abs(actions.T @ changes).max() < 5 * len(rows) ** 0.5:
            return np.zeros(goes_on.shape)
        return discounted_sums(self.errors(0.0, np.linalg.norm(table, axis=1), 1.0), 0.9 * goes_on)

    def errors(self, rewards: Any, values: np.ndarray, gamma: float) -> np.ndarray:
        """r + γ·V(next) − V at each step, given a value for each of the rollout's observations."""
        dones, truncated = self.arrays["dones"], self.arrays["truncated"]
        own, finals, last = np.split(values, [dones.size, len(values) - dones.shape[1]])
        following = np.concatenate([own[len(last) :], last]).reshape(dones.shape) * ~dones
        following[truncated] = finals
        return rewards + gamma * following - own.reshape(dones.shape)
