"""The trust region: measuring how far the policy is from the old one, and moving within a limit."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch as th

from sb3_trust.distributed.world import World
from sb3_trust.networks.network import Network
from sb3_trust.networks.parameters import Checkpoint, Parts
from sb3_trust.optim import backtrack
from sb3_trust.rollout.data import Batch, Rollout
from sb3_trust.step.objectives import Divergence, Objective, Point, Term, applies
from sb3_trust.step.old_policy import OldPolicy

Ceilings = Mapping[str, float]
"""The most that some terms may be, by name."""
NO_CEILINGS: Ceilings = {}


class Position(NamedTuple):
    """The present policy against the old one, over every sample on every rank, in double precision."""

    terms: dict[str, float]
    objective: float
    """The weighted sum of the terms."""
    kl: float
    max_state_kl: float
    approx_kl: float
    effective_samples: float
    """mean(r)² / mean(r²): the share of the samples that still counts."""

    def within(self, max_kl: float, ceilings: Ceilings) -> bool:
        return self.kl <= max_kl and all(self.terms[name] <= ceiling for name, ceiling in ceilings.items())


class Move(NamedTuple):
    fraction: float = 0.0
    """The share of the step that was taken."""
    backtracks: int = 0
    proposed_kl: float = 0.0
    """The KL of the whole step."""


class TrustRegion:
    """The policies within a KL of ``radius`` of the one that ``network`` is now.

    ``position`` is where the policy was last measured.
    """

    def __init__(
        self, network: Network, rollout: Rollout, radius: float, world: World, quick: Network | None = None
    ) -> None:
        self.network, self.rollout, self.radius, self.world = network, rollout, radius, world
        self.chunks, self.reused_chunks = rollout.chunks(network.chunk), rollout.reused_chunks(network.chunk)
        self.old = OldPolicy(network, rollout, self.chunks, quick)
        if not self.old.log_probs[rollout.first :].isfinite().all():
            raise ValueError("The policy's action distribution is not finite on this rollout, so it cannot be updated.")
        self._kept = self.old.weights
        self.objective = Objective(network, self.old, {})
        self.start = self.position = Position({}, 0.0, 0.0, 0.0, 0.0, 1.0)

    def set_objective(self, terms: dict[str, tuple[float, Term]]) -> None:
        """``start`` is then its value at the old policy."""
        self.objective, moved = self.objective.having(**terms), self.position.kl
        self.start = self.position = self._measure(self.old.outputs, self.objective.terms)
        for name, value in self.start.terms.items():
            if not math.isfinite(value):
                raise ValueError(f"The objective's term {name!r} is {value} on this rollout, so there is no update.")
        if moved:
            self.measure()

    def _measure(self, outputs: Callable[[Batch], th.Tensor], terms: dict[str, tuple[float, Term]]) -> Position:
        sums = th.zeros(4 + len(terms), dtype=th.float64, device=self.rollout.device)
        largest = sums.new_zeros(1)
        for batch in self.chunks:
            point = Point(self.old, batch, outputs(batch).double())
            ratio, kl = point.ratio, Divergence().values(point)
            columns = [kl, ratio - 1 - point.log_ratio, ratio, ratio**2, *(x.values(point) for _, x in terms.values())]
            sums += th.stack(columns).sum(1)
            th.maximum(largest, kl.max(), out=largest)
        for batch in self.reused_chunks if terms else ():
            point = Point(self.old, batch, outputs(batch).double())
            for index, (_, term) in enumerate(terms.values(), start=4):
                if applies(term, batch):
                    sums[index] += term.values(point).sum()
        ranks = self.world.stack(th.cat([largest, sums / self.rollout.size])).cpu().numpy()
        kl, approx_kl, first, second, *means = ranks[:, 1:].mean(0).tolist()
        return Position(
            terms=dict(zip(terms, means, strict=True)),
            objective=sum(weight * mean for (weight, _), mean in zip(terms.values(), means, strict=True) if weight),
            kl=kl,
            max_state_kl=float(ranks[:, 0].max()),
            approx_kl=approx_kl,
            effective_samples=first * first / second if second else 0.0,
        )

    def measure(self) -> Position:
        self.position = self._measure(self.network.outputs, self.objective.terms)
        return self.position

    def kl_of(self, step: Parts) -> float:
        """The KL at the end of this step. The policy is then put back."""
        origin = Checkpoint(step)
        origin.move(step, 1)
        kl = self._measure(self.network.outputs, {}).kl
        origin.restore()
        return kl

    def narrow(self, radius: float) -> None:
        """Lower the radius, but leave room beyond what the update has used already."""
        self.radius = min(self.radius, max(radius, 2 * self.position.kl))

    def radii(self, count: float) -> float:
        """``count`` times the radius. Infinitely many are no limit, even where a schedule has made the radius 0."""
        return count * self.radius if count < math.inf else math.inf

    def search(
        self, origin: Checkpoint, step: Parts, accepts: Callable[[Position], bool], factor: float, max_trials: int
    ) -> Move:
        """Go to the first acceptable point of ``origin + factorᵏ·step``, or else back to where we last measured."""
        # Some kernels round differently from call to call: with TF32, by enough for a KL of about 10⁻⁶.
        before, kls = self.position.kl + 1e-3 * max(self.position.kl, self.radius) + 1e-9, []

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

    def limit(self, origin: Checkpoint, step: Parts, max_kl: float, ceilings: Ceilings = NO_CEILINGS) -> Move:
        """Take as much of ``step`` as keeps the KL finite and at most ``max_kl``, and the terms under any ceilings."""
        return self.search(origin, step, lambda position: position.within(max_kl, ceilings), factor=0.8, max_trials=40)

    @contextlib.contextmanager
    def confined(self, tensors: Iterable[th.Tensor], max_kl: float) -> Iterator[None]:
        """Whatever the block does to ``tensors`` is scaled back until the KL is within ``max_kl``, or no worse."""
        origin = Checkpoint(tensors)
        yield
        if step := origin.displacement():
            self.limit(origin, step, max(max_kl, self.position.kl))

    def keep(self) -> None:
        self._kept = Checkpoint(self._kept.values)

    def stay(self) -> None:
        """Take no step: put the actor back exactly as the update found it, or as it was at the last ``keep``."""
        if self._kept.displacement() or not self.network.critic_is_apart or self.world.size > 1:
            self._kept.restore()
            self.measure()
