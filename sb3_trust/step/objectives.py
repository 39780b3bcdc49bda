"""What an update maximizes: a weighted sum of named terms, each with a value and a gradient."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch as th

from sb3_trust.networks.calls import PolicyCalls
from sb3_trust.networks.network import Network
from sb3_trust.networks.parameters import Parts
from sb3_trust.rollout.data import Batch
from sb3_trust.step.old_policy import OldPolicy


class Point:
    """The present policy on one batch, beside the old one. It computes in the precision of ``outputs``."""

    def __init__(self, old: OldPolicy, batch: Batch, outputs: th.Tensor) -> None:
        self.old, self.family, self.batch, self.outputs = old, old.family, batch, outputs
        self.actions = batch.take(old.actions)
        self.log_ratio = self.family.log_prob(outputs, self.actions) - batch.take(old.log_probs).to(outputs.dtype)
        self.ratio = self.log_ratio.exp()
        """r = π(a|s) / π_old(a|s)."""

    def old_outputs(self) -> th.Tensor:
        return self.old.outputs(self.batch).to(self.outputs.dtype)


class Term(Protocol):
    def values(self, point: Point) -> th.Tensor:
        """A number for each sample. The term is their mean over the rollout."""

    def gradient(self, point: Point, weight: float, into: Parts) -> th.Tensor | None:
        """The gradient of their sum in ``point.outputs``.

        A term that is no function of those outputs adds ``weight`` times its gradient to ``into`` instead.
        """


class Surrogate:
    """L = r·A, the one kind of term that samples reused from earlier rollouts add to.

    Two options limit how hard a sample pulls once its ratio has moved, and leave the value as it is.

    ``clip`` is PPO's clipping. Past ``max_ratio``, c, the gradient is that of c·log r: r·A can grow exponentially in
    a step whose KL grows quadratically, so a network that can single out one state would move that state very far.
    """

    def __init__(self, advantages: th.Tensor, max_ratio: float = math.inf, clip: float | None = None) -> None:
        self.advantages, self._max_ratio, self._clip = advantages, max_ratio, clip
        self.clipped, self.seen = advantages.new_zeros(()), 0

    def values(self, point: Point) -> th.Tensor:
        return point.ratio * point.batch.take(self.advantages)

    def gradient(self, point: Point, weight: float, into: Parts) -> th.Tensor:
        ratio, advantages = point.ratio, point.batch.take(self.advantages)
        pull = ratio.clamp(max=self._max_ratio) * advantages
        if self._clip is not None:
            outside = (ratio - 1).abs() > self._clip
            pull.masked_fill_(outside & ((ratio > 1) == (advantages > 0)), 0)
            self.clipped += outside.sum()
            self.seen += len(outside)
        return point.family.score(point.outputs, point.actions) * pull.unsqueeze(1)


class Divergence:
    """KL(π_old ‖ π)."""

    def values(self, point: Point) -> th.Tensor:
        return point.family.kl(point.old_outputs(), point.outputs).clamp(min=0)

    def gradient(self, point: Point, weight: float, into: Parts) -> th.Tensor:
        return point.family.kl_gradient(point.old_outputs(), point.outputs)


class ReferenceDivergence:
    """KL(π ‖ reference), given the reference's outputs for a batch."""

    def __init__(self, reference: Callable[[Batch], th.Tensor]) -> None:
        self._reference = reference

    def values(self, point: Point) -> th.Tensor:
        return point.family.kl(point.outputs, self._reference(point.batch).to(point.outputs.dtype))

    def gradient(self, point: Point, weight: float, into: Parts) -> th.Tensor:
        reference = self._reference(point.batch).to(point.outputs.dtype)
        return th.autograd.functional.vjp(lambda x: point.family.kl(x, reference).sum(), point.outputs)[1]


class Entropy:
    def values(self, point: Point) -> th.Tensor:
        return point.family.entropy(point.outputs)

    def gradient(self, point: Point, weight: float, into: Parts) -> th.Tensor:
        return point.family.entropy_gradient(point.outputs)


class GaussianReserve:
    """What keeps a Gaussian policy exploring: a pull of its noise towards ``log_std``, and of its mean into the bounds.

    Beyond a bound every action is clipped to the same one, so the surrogate cannot bring the mean back.
    """

    def __init__(self, log_std: th.Tensor, pull: float, low: th.Tensor, high: th.Tensor) -> None:
        self._log_std, self._pull, self._low, self._high = log_std, pull, low, high
        self._half = (high / 2 - low / 2).clamp(min=1e-12)

    def _parts(self, point: Point) -> tuple[th.Tensor, th.Tensor]:
        mean, log_std = point.outputs[:, -2 * len(self._low) :].chunk(2, dim=1)
        return (mean - mean.clamp(self._low, self._high)) / self._half, log_std - self._log_std

    def values(self, point: Point) -> th.Tensor:
        outside, widening = self._parts(point)
        return (self._pull * (widening - th.expm1(2 * widening) / 2) - 0.15 * outside.square()).sum(1)

    def gradient(self, point: Point, weight: float, into: Parts) -> th.Tensor:
        outside, widening = self._parts(point)
        logits = outside.new_zeros(len(outside), point.outputs.shape[1] - 2 * len(self._low))
        return th.cat([logits, -0.3 * outside / self._half, -self._pull * th.expm1(2 * widening)], dim=1)


class Samples(NamedTuple):
    """What a function in ``objective_terms`` is given: some samples of the rollout, on the policy's device."""

    observations: Any
    actions: th.Tensor
    advantages: th.Tensor
    returns: th.Tensor
    old_log_prob: th.Tensor
    extras: dict[str, Any]
    """Action masks or LSTM states: ``policy.evaluate_actions(observations, actions, **extras)`` suits any policy."""


class TorchTerm:
    """A term in ordinary torch code, which returns a number for each of a batch's inputs, or one for them all."""

    def __init__(self, name: str, calls: PolicyCalls, function: Callable[[Batch], Any]) -> None:
        self._name, self._calls, self._function = name, calls, function

    def _values(self, batch: Batch) -> th.Tensor:
        with self._calls.same_noise(batch):
            result = self._function(batch)
        if not isinstance(result, th.Tensor) or result.numel() not in (1, batch.inputs.size):
            found = f"shape {tuple(result.shape)}" if isinstance(result, th.Tensor) else type(result).__name__
            raise ValueError(
                f"The objective's term {self._name!r} must give a tensor with one number, or one for each of the "
                f"{batch.inputs.size} samples, not {found}."
            )
        return batch.unpadded(result.reshape(-1).expand(batch.inputs.size))

    def values(self, point: Point) -> th.Tensor:
        return self._values(point.batch).to(point.outputs.dtype)

    def gradient(self, point: Point, weight: float, into: Parts) -> None:
        values = self._calls.recorded(self._values, point.batch)
        self._calls.pull(values, th.full_like(values, weight), into)


def entropy_term(calls: PolicyCalls, ent_coef: float) -> Term:
    """The closed form, unless the policy has an entropy of its own that counts. With None, PPO's estimate."""
    if not (ent_coef and calls.has_own_entropy()):
        return Entropy()

    def entropy(batch: Batch) -> th.Tensor:
        _, log_probs, entropies = calls.evaluate_actions(batch)
        given = -log_probs if entropies is None else entropies
        return given.reshape(batch.inputs.size, -1).mean(1) if given.numel() > 1 else given

    return TorchTerm("entropy", calls, entropy)


def users_term(name: str, function: Callable[..., Any], calls: PolicyCalls, old: OldPolicy) -> Term:
    def call(batch: Batch) -> Any:
        stored = batch.rollout.columns
        columns = (batch.padded(x).float() for x in (stored["advantages"], stored["returns"], old.log_probs))
        given = batch.tensors(), calls.actions(batch), *columns, calls.arguments(batch)
        return function(calls.policy, Samples(*given))  # type: ignore[arg-type]

    return TorchTerm(name, calls, call)


def applies(term: Term, batch: Batch) -> bool:
    return not batch.earlier or isinstance(term, Surrogate)


class Objective(NamedTuple):
    network: Network
    old: OldPolicy
    terms: dict[str, tuple[float, Term]]
    """Each term's weight. One with a weight of 0 is only measured."""

    def having(self, **terms: tuple[float, Term]) -> Objective:
        return self._replace(terms=self.terms | terms)

    def weighted(self, weights: dict[str, float]) -> Objective:
        return self.having(**{name: (weight, self.terms[name][1]) for name, weight in weights.items()})

    def pulls(self) -> bool:
        """Whether anything but the KL has a gradient on this rank."""
        terms = [term for weight, term in self.terms.values() if weight and not isinstance(term, Divergence)]
        return any(not isinstance(term, Surrogate) or term.advantages.any() for term in terms)

    def of(self, name: str) -> Objective:
        """One of its terms alone."""
        return self._replace(terms={name: (1.0, self.terms[name][1])})

    def add_gradient(self, batch: Batch, scale: float, into: Parts, dtype: th.dtype = th.float32) -> None:
        """Add ``scale`` times the gradient in the parameters, summed over the batch."""
        forward = self.network.actor(batch)
        point, cotangent = Point(self.old, batch, forward.outputs.to(dtype)), None
        for weight, term in self.terms.values():
            if weight and applies(term, batch) and (gradient := term.gradient(point, scale * weight, into)) is not None:
                if cotangent is None:
                    cotangent = gradient * (scale * weight)
                else:
                    cotangent.add_(gradient, alpha=scale * weight)
        if cotangent is not None:
            forward.pull(cotangent.float(), into)

    def add_loss_gradient(self, batch: Batch, scale: float, into: Parts) -> None:
        self.add_gradient(batch, -scale, into)
