"""The neighbourhood of the policy that collected a rollout: measuring where we are, and moving within it."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch as th

from sb3_trust.distributed import World
from sb3_trust.optim import backtrack
from sb3_trust.policy.network import Network
from sb3_trust.policy.parameters import Origin, Parts
from sb3_trust.policy.samples import Samples


class Position(NamedTuple):
    """The current policy against the old one, over every sample on every rank, in double precision."""

    surrogate: float
    """mean(r·A)."""
    objective: float
    """The surrogate plus the entropy bonus."""
    kl: float
    max_state_kl: float
    approx_kl: float
    entropy: float
    effective_samples: float
    """mean(r)² / mean(r²): the share of the samples that still counts."""


class Move(NamedTuple):
    fraction: float = 0.0
    """The share of the step that was taken."""
    backtracks: int = 0
    proposed_kl: float = 0.0
    """The KL of the whole step."""


def moments(values: th.Tensor, world: World) -> tuple[float, float]:
    """The mean and variance over all ranks."""
    own = values.double().mean()
    means, variances = world.stack(th.stack([own, (values.double() - own).square().mean()])).T
    return float(means.mean()), float(variances.mean() + means.var(correction=0))


class TrustRegion:
    """Takes the policy as it is now for the old policy."""

    def __init__(
        self, samples: Samples, network: Network, world: World, normalize_advantage: bool, ent_coef: float
    ) -> None:
        self.samples, self.network, self.family, self.world = samples, network, network.family, world
        self.ent_coef = ent_coef
        self.chunks = samples.chunks(network.chunk)
        self.actions = self.family.encode(samples.actions)

        mean, variance = moments(samples.advantages, world)
        self.advantages = samples.advantages
        if normalize_advantage:
            self.advantages = ((self.advantages.double() - mean) / (math.sqrt(variance) or math.inf)).float()
        self.has_signal = bool(variance or (mean and not normalize_advantage) or ent_coef)
        """Whether the objective depends on the policy at all."""

        rows = th.cat([batch.rows for batch in self.chunks])
        self.old = th.cat([network.outputs(batch) for batch in self.chunks])[rows.argsort()]
        self.old_log_probs = th.empty(samples.size, dtype=th.float64, device=samples.device)
        for batch in self.chunks:
            self.old_log_probs[batch.rows] = self.family.log_prob(
                self.old[batch.rows].double(), self.actions[batch.rows]
            )
        self.start = self.position = self._measure(self.old[batch.rows] for batch in self.chunks)
        if not math.isfinite(sum(self.start)):
            raise ValueError("The policy's action distribution is not finite on this rollout, so it cannot be updated.")

    def _measure(self, outputs: Iterable[th.Tensor]) -> Position:
        sums = th.zeros(6, dtype=th.float64, device=self.samples.device)
        largest = sums.new_zeros(())
        for batch, output in zip(self.chunks, outputs, strict=True):
            rows, new = batch.rows, output.double()
            log_ratio = self.family.log_prob(new, self.actions.index_select(0, rows)) - self.old_log_probs[rows]
            ratio, kl = log_ratio.exp(), self.family.kl(self.old.index_select(0, rows).double(), new).clamp(min=0)
            terms = ratio * self.advantages[rows], kl, ratio - 1 - log_ratio, self.family.entropy(new), ratio, ratio**2
            sums += th.stack(terms).sum(1)
            largest = th.maximum(largest, kl.max())
        ranks = self.world.stack(th.cat([sums / self.samples.size, largest[None]]))
        surrogate, mean_kl, approx_kl, entropy, first, second = ranks[:, :-1].mean(0).tolist()
        return Position(
            surrogate=surrogate,
            objective=surrogate + self.ent_coef * entropy,
            kl=mean_kl,
            max_state_kl=float(ranks[:, -1].max()),
            approx_kl=approx_kl,
            entropy=entropy,
            effective_samples=first * first / second if second else 0.0,
        )

    def measure(self) -> Position:
        self.position = self._measure(map(self.network.outputs, self.chunks))
        return self.position

    def search(
        self, origin: Origin, step: Parts, accepts: Callable[[Position], bool], factor: float, max_trials: int
    ) -> Move:
        """Go to the first acceptable point of ``origin + factorᵏ·step``, or else back to where we last measured."""
        before, kls = self.position.kl * (1 + 1e-6) + 1e-12, []

        def trial(fraction: float) -> bool:
            origin.move(step, fraction)
            kls.append(self.measure().kl)
            return math.isfinite(self.position.kl) and accepts(self.position)

        search = backtrack(trial, factor, max_trials)
        if not search.fraction:
            origin.move(step, 0)
            if not self.measure().kl <= before:  # Something outside the step moved the policy too.
                origin.restore()
                if not self.measure().kl <= before:
                    raise ValueError(
                        "The policy's distribution changes from call to call in eval mode, with the same weights, "
                        "so no step can be checked. Look for a layer that updates its state outside training mode."
                    )
        return Move(*search, proposed_kl=kls[0])

    def limit(self, origin: Origin, step: Parts, max_kl: float) -> Move:
        """Take as much of ``step`` as keeps the KL finite and at most ``max_kl``."""
        return self.search(origin, step, lambda position: position.kl <= max_kl, factor=0.8, max_trials=40)

    @contextlib.contextmanager
    def confined(self, tensors: Iterable[th.Tensor], max_kl: float) -> Iterator[None]:
        """Whatever the block does to ``tensors`` is scaled back until the KL is within ``max_kl``, or no worse."""
        origin = Origin(tensors)
        yield
        self.limit(origin, origin.displacement(), max(max_kl, self.position.kl))
