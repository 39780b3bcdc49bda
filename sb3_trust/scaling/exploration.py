"""The unit of actions: where an untrained Gaussian policy starts, and how much noise it has."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_trust.compat.untrained import is_orthogonal, is_untrained
from sb3_trust.rollout.data import leaves
from sb3_trust.rollout.sums import standardized
from sb3_trust.scaling.layers import is_head

MAX_NOISE = 0.9
"""The initial standard deviation of a single action, as a share of the radius."""
SDE_NOISE = 1.0
"""That of each entry of gSDE's noise matrix. It is SB3's: gSDE is asked for where wide exploration is needed."""
TRUSTED = 4.0
"""Bounds up to this far from their middle are taken at their word. Wider ones may be nominal."""
UNBOUNDED = 1e12
"""Bounds wider than this stand for "unbounded"."""


class ActionRange:
    """The actions worth trying are those within a *radius* of a centre. At half the range, that is all of them.

    A hybrid policy's continuous entries come last, in its actions and in its head. The others are left alone.
    """

    def __init__(self, policy: Any) -> None:
        self._policy, space = policy, policy.action_space
        layout = getattr(policy, "action_layout", None)
        self._own = slice(-layout.n_continuous if layout else None, None)
        self.low, self.high = (bound.astype(np.float64).ravel()[self._own] for bound in (space.low, space.high))
        if policy.squash_output:
            self.low, self.high = -np.ones_like(self.low), np.ones_like(self.low)
        half = self.high / 2 - self.low / 2
        self.widest = np.where((half > 0) & (half <= UNBOUNDED), half, 1.0)
        self.first = np.where(self.widest > TRUSTED, 1.0, self.widest)

    def _log_std(self, radius: np.ndarray) -> th.Tensor:
        # With more joints each gets less, so that the length of the noise vector grows only slowly.
        log_std = np.log(radius * MAX_NOISE * len(radius) ** -0.35)
        if getattr(self._policy, "use_sde", False):
            log_std += math.log(SDE_NOISE / MAX_NOISE)
            log_std = log_std if self._policy.log_std.shape[1] > 1 else log_std.mean(keepdims=True)
        return th.as_tensor(log_std).to(self._policy.log_std).expand_as(self._policy.log_std)

    def explore(self, radius: np.ndarray, before: Any = None) -> None:
        """Centre the policy as near to 0 as leaves room for this radius, with noise to match.

        Given the radius that the head was scaled for ``before``, scale the head too.
        """
        policy = self._policy
        policy.log_std.data.copy_(self._log_std(radius))
        middle = self.low / 2 + self.high / 2
        centre = np.clip(0, np.minimum(self.low + radius, middle), np.maximum(self.high - radius, middle))
        policy.action_net.bias.data[self._own].copy_(th.as_tensor(centre))
        if before is not None:
            policy.action_net.weight.data[self._own].mul_(th.as_tensor(radius / before)[:, None].to(policy.log_std))

    def clipped(self, actions: np.ndarray) -> np.ndarray:
        """The continuous entries of the policy's actions, as the environment gets them."""
        return actions.reshape(len(actions), -1)[:, self._own].clip(self.low, self.high)

    def is_in_doubt(self, noise_too: bool) -> bool:
        """Whether some bounds are wide, and the policy still has the random head, and the noise, that we gave it."""
        policy = self._policy
        if not (self.widest > self.first).any() or not (policy.log_std.requires_grad and is_head(policy.action_net)):
            return False
        weight = policy.action_net.weight.detach().clone()
        weight[self._own] /= th.as_tensor(self.first)[:, None].to(weight)
        untrained = is_orthogonal(weight) if policy.ortho_init else is_untrained(policy, policy.action_net)
        return untrained and (not noise_too or th.allclose(policy.log_std, self._log_std(self.first)))


class RadiusSearch:
    """Tells nominal bounds from real ones, by trying them.

    Each stage draws every step's radius at random from a range 30 times wide, and the next stage reaches ten times
    further. The search ends at the bounds, or sooner if larger actions change nothing more, or if they cost far more
    than anything else that the reward holds. Dimensions with the same bounds share one result.
    """

    def __init__(self, action_range: ActionRange, rng: np.random.Generator) -> None:
        self._range, self._rng = action_range, rng
        self.radius = action_range.first.copy()
        """The result so far."""
        self._rising = action_range.widest > action_range.first
        self._groups = np.unique([action_range.low, action_range.high], axis=1, return_inverse=True)[1].ravel()
        self._top, self._steps = 1.0, list[tuple[np.ndarray, ...]]()
        self._affordable, self._idle = 1.0, (0.0, math.inf)
        self._limits: dict[int, float] = {}

    @property
    def done(self) -> bool:
        return not self._rising.any()

    def draw(self) -> None:
        """Set the policy's noise for one step."""
        self._share = 30 ** -self._rng.random()
        widest = np.minimum(self._top, self._range.widest)
        self._range.explore(np.where(self._rising, self._share * widest, self.radius))

    def observe(self, before: Any, actions: np.ndarray, rewards: np.ndarray, after: Any, dones: np.ndarray) -> None:
        states = _some_entries(before)
        shares = np.full(len(rewards), self._share)
        actions = self._range.clipped(actions) - np.clip(0, self._range.low, self._range.high)
        self._steps.append(
            (shares, states, actions, rewards.astype(float), _some_entries(after) - states, dones.copy())
        )
        if len(self._steps) >= max(24, max(128, 10 * actions.shape[1]) / len(rewards)):
            self._end_stage(*map(np.concatenate, zip(*self._steps, strict=True)))
            self._top, self._steps = 10 * self._top, []

    def rest(self, radius: np.ndarray, for_good: bool) -> None:
        """Between rollouts, leave the policy with this radius."""
        self._range.explore(radius, before=self._range.first if for_good else None)

    def _end_stage(self, shares: Any, states: Any, actions: Any, rewards: Any, changes: Any, dones: Any) -> None:
        reached = np.minimum(self._top, self._range.widest)
        self.radius[self._rising] = reached[self._rising]
        if self._costs_too_much(shares, rewards):
            self.radius[self._rising] = np.minimum(reached, self._affordable)[self._rising]
            self._rising[:] = False
        responses = [(rewards[:, None], slice(None))]
        if (~dones).sum() > len(dones) / 2:
            responses.append((changes[~dones], ~dones))
        for group in np.unique(self._groups[self._rising]):
            own = self._groups == group
            top, earlier = reached[own][0], self._limits.pop(group, math.inf)
            limits = [earlier, math.inf, *(top / np.array([3, 10, 30]))]
            clipped = [actions.clip(-cut, cut) for cut in (np.where(own, limit, math.inf) for limit in limits)]
            as_earlier, unlimited, *_ = errors = [
                sum(_misfit(y, states[rows], a[rows]) for y, rows in responses) for a in clipped
            ]
            best, threshold = int(np.argmin(errors)), 10 + sum(y.shape[1] for y, _ in responses)
            limit = min(limits[best], top)
            # The last stage's limit fits as well as any, and clearly better than none.
            if as_earlier - errors[best] < threshold < unlimited - as_earlier:
                self.radius[own], self._rising[own] = earlier, False
            elif any(_has_effect(clipped[best][rows][:, own], y, states[rows]) for y, rows in responses):
                self._limits[group] = limit
                # A limit that grew with the actions is no limit of theirs, but a store that they fill.
                if unlimited - errors[best] > threshold and limit < 3.5 * earlier:
                    self.radius[own] = limit
        self._rising &= reached < self._range.widest
        self._range.explore(self.radius)

    def _costs_too_much(self, shares: np.ndarray, rewards: np.ndarray) -> bool:
        """Against the rewards of the smallest actions, unless those already consist of the actions' own cost."""
        thirds = np.array_split(shares.argsort(), 3)
        typical = [float(np.median(rewards[rows])) for rows in thirds]
        if self._top == 1:
            size, larger = (abs(typical[third]) + float(rewards[thirds[third]].std()) for third in (0, -1))
            # Rewards in proportion to the action grow about ninefold between these thirds; others, about twofold.
            self._idle = typical[0], size if larger < 4.5 * size else math.inf
        level, size = self._idle
        for rows, reward in zip(thirds, typical, strict=True):
            if level - reward <= size / 2:
                self._affordable = max(self._affordable, self._top * float(np.median(shares[rows])))
        return level - typical[-1] > 30 * size


def _some_entries(observations: Any) -> np.ndarray:
    flat = np.hstack([array.reshape(len(array), -1) for array in leaves(observations)])
    return flat[:, :: math.ceil(flat.shape[1] / 16)].astype(np.float64)


def _residuals(responses: np.ndarray, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Of a quadratic regression on states and actions, in units of each response's spread."""
    columns = [states, actions, np.square(states), np.square(actions)]
    if states.shape[1] * actions.shape[1] <= 16:
        columns.append((states[:, :, None] * actions[:, None]).reshape(len(states), -1))
    inputs, responses = standardized(np.hstack(columns)), standardized(responses)
    return responses - inputs @ np.linalg.lstsq(inputs, responses, rcond=1e-8)[0]


def _misfit(responses: np.ndarray, states: np.ndarray, actions: np.ndarray) -> float:
    """The regression's negative log-likelihood."""
    return len(states) / 2 * float(np.log(_residuals(responses, states, actions).var(0) + 1e-4).sum())


def _has_effect(actions: np.ndarray, responses: np.ndarray, states: np.ndarray) -> bool:
    """Whether an action, or its size, goes with what the states leave unexplained. Ranks make the test safe."""
    unexplained = _residuals(responses, states, actions[:, :0]).round(2)
    columns = [actions, np.abs(actions)]
    if states.shape[1] * actions.shape[1] <= 16:
        columns.append((standardized(states)[:, :, None] * standardized(actions)[:, None]).reshape(len(states), -1))
    first, second = (standardized(_ranks(x)) for x in (np.hstack(columns), unexplained))
    return bool(np.abs(first.T @ second).max() > 5 * math.sqrt(len(states)))


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.stack([np.sort(column).searchsorted(column) for column in values.T], axis=1)
