"""Action distributions as functions of one matrix of *outputs*, with a row of parameters for each state.

Outputs are a snapshot, which SB3's distribution objects are not: it reuses and mutates them. Everything is summed
over action dimensions, and every gradient is with respect to the outputs, row by row.
"""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution, SquashedDiagGaussianDistribution, TanhBijector
from torch import distributions as td
from torch.nn.functional import logsigmoid

from sb3_trust.stock import is_stock

IMPOSSIBLE = -1e8
"""The logit of a masked action, as in sb3-contrib. It is finite, so that 0·logit is 0."""

Product = Callable[[th.Tensor], th.Tensor]


class Family(ABC):
    @abstractmethod
    def outputs(self, distribution: Distribution) -> th.Tensor:
        """The parameters of SB3's distribution object, still attached to their graph."""

    def encode(self, actions: th.Tensor) -> th.Tensor:
        """The buffer's actions in the form that the other methods take."""
        return actions.float()

    @abstractmethod
    def log_prob(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """log π(a|s), up to a term that does not depend on the outputs."""

    @abstractmethod
    def score(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The gradient of ``log_prob``."""

    @abstractmethod
    def kl(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        """KL(old ‖ new)."""

    @abstractmethod
    def kl_gradient(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        """The gradient of ``kl`` in ``new``."""

    @abstractmethod
    def entropy(self, outputs: th.Tensor) -> th.Tensor: ...

    @abstractmethod
    def entropy_gradient(self, outputs: th.Tensor) -> th.Tensor: ...

    @abstractmethod
    def fisher(self, outputs: th.Tensor) -> Product:
        """Multiplication by the Hessian of ``kl(outputs, ·)`` at ``outputs``."""


class Gaussian(Family):
    """Outputs are [mean, log std]. Squashing is a bijection, so it changes neither ratios nor KLs."""

    def __init__(self, squashed: bool) -> None:
        self.squashed = squashed

    def outputs(self, distribution: Distribution) -> th.Tensor:
        (normal,) = _parts(distribution)
        return th.cat([normal.loc, normal.scale.log()], dim=1)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return TanhBijector.inverse(actions.float()) if self.squashed else actions.float()

    def log_prob(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        mean, log_std = outputs.chunk(2, dim=1)
        z = (actions - mean) / log_std.exp()
        return -th.addcmul(log_std, z, z, value=0.5).sum(1) - 0.5 * math.log(2 * math.pi) * mean.shape[1]

    def score(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        mean, log_std = outputs.chunk(2, dim=1)
        std = log_std.exp()
        z = (actions - mean) / std
        return th.cat([z / std, z * z - 1], dim=1)

    def kl(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        shift, shrink = (old - new).chunk(2, dim=1)
        z = shift / new.chunk(2, dim=1)[1].exp()
        return 0.5 * (z * z + th.expm1(2 * shrink) - 2 * shrink).sum(1)

    def kl_gradient(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        shift, shrink = (old - new).chunk(2, dim=1)
        std = new.chunk(2, dim=1)[1].exp()
        z = shift / std
        return th.cat([z / std, th.addcmul(th.expm1(2 * shrink), z, z)], dim=1).neg_()

    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        return (outputs.chunk(2, dim=1)[1] + 0.5 * math.log(2 * math.pi * math.e)).sum(1)

    def entropy_gradient(self, outputs: th.Tensor) -> th.Tensor:
        mean, log_std = outputs.chunk(2, dim=1)
        return th.cat([th.zeros_like(mean), th.ones_like(log_std)], dim=1)

    def fisher(self, outputs: th.Tensor) -> Product:
        log_std = outputs.chunk(2, dim=1)[1]
        return th.cat([th.exp(-2 * log_std), th.full_like(log_std, 2)], dim=1).mul


class _Logits(Family):
    """Outputs are logits: the natural parameters, for which several gradients take one form."""

    @abstractmethod
    def probs(self, outputs: th.Tensor) -> th.Tensor: ...

    def outputs(self, distribution: Distribution) -> th.Tensor:
        return th.cat([part.logits for part in _parts(distribution)], dim=1).clamp(IMPOSSIBLE, -IMPOSSIBLE)

    def kl_gradient(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        return self.probs(new) - self.probs(old)

    def entropy_gradient(self, outputs: th.Tensor) -> th.Tensor:
        return -self.fisher(outputs)(outputs)


class Categorical(_Logits):
    """One or more independent choices, with their logits side by side."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self._runs = [(size, len(list(run))) for size, run in itertools.groupby(sizes)]

    def _by_choice(self, function: Callable[..., th.Tensor], *matrices: th.Tensor) -> th.Tensor:
        """Apply ``function`` to blocks of shape (choices, options, rows): torch is slow along a short last axis."""
        results, start = [], 0
        for size, count in self._runs:
            blocks = (matrix.T[start : start + size * count].reshape(count, size, -1) for matrix in matrices)
            results.append(function(*blocks).flatten(0, 1))
            start += size * count
        return (results[0] if len(results) == 1 else th.cat(results)).T

    def _log_probs(self, outputs: th.Tensor) -> th.Tensor:
        return self._by_choice(lambda logits: logits.log_softmax(1), outputs)

    def probs(self, outputs: th.Tensor) -> th.Tensor:
        return self._by_choice(lambda logits: logits.softmax(1), outputs)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return actions.long() + th.tensor([0, *itertools.accumulate(self.sizes[:-1])], device=actions.device)

    def log_prob(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return self._log_probs(outputs).gather(1, actions).sum(1)

    def score(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return th.zeros_like(outputs).scatter_(1, actions, 1.0).sub_(self.probs(outputs))

    def kl(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        log_old = self._log_probs(old)
        return (log_old.exp() * (log_old - self._log_probs(new))).sum(1)

    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        log_probs = self._log_probs(outputs)
        return -(log_probs.exp() * log_probs).sum(1)

    def fisher(self, outputs: th.Tensor) -> Product:
        probs = self.probs(outputs)
        return lambda tangent: self._by_choice(lambda p, t: p * (t - (p * t).sum(1, keepdim=True)), probs, tangent)


class Bernoulli(_Logits):
    def probs(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.sigmoid()

    def log_prob(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return logsigmoid(outputs * (2 * actions - 1)).sum(1)

    def score(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return actions - outputs.sigmoid()

    def kl(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        on, off = (a.sigmoid() * (logsigmoid(a) - logsigmoid(b)) for a, b in ((old, new), (-old, -new)))
        return (on + off).sum(1)

    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        on, off = (logits.sigmoid() * logsigmoid(logits) for logits in (outputs, -outputs))
        return -(on + off).sum(1)

    def fisher(self, outputs: th.Tensor) -> Product:
        return (outputs.sigmoid() * (-outputs).sigmoid()).mul


class Custom(Family):
    """A user's distribution, built on any torch distributions that have a registered KL. Autograd does the rest."""

    def __init__(self, distribution: Distribution) -> None:
        self._template = copy.copy(distribution)
        self._shapes = [value.shape[1:] for value in self._values(distribution)]
        if any(map(_has_learned_transform, _parts(distribution))):
            raise ValueError("The policy's TransformedDistribution has transforms that learn, so it has no exact KL.")
        for core in map(_core, _parts(distribution)):
            try:
                td.kl_divergence(core, core)
            except NotImplementedError as error:
                raise ValueError(
                    f"The policy's {type(core).__name__} distribution has no exact KL, which a trust region needs. "
                    "Add one with torch.distributions.kl.register_kl."
                ) from error

    @staticmethod
    def _values(distribution: Distribution) -> list[th.Tensor]:
        return [getattr(core, name) for core in map(_core, _parts(distribution)) for name in _parameter_names(core)]

    def _rebuild(self, outputs: th.Tensor) -> list[Any]:
        columns = outputs.split([shape.numel() for shape in self._shapes], dim=1)
        values = (column.reshape(-1, *shape) for column, shape in zip(columns, self._shapes, strict=True))
        return [_with_parameters(part, values) for part in _parts(self._template)]

    def outputs(self, distribution: Distribution) -> th.Tensor:
        columns = [value.reshape(len(value), -1) for value in self._values(distribution)]
        return th.cat(columns, dim=1).clamp(min=IMPOSSIBLE)

    def log_prob(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        distribution, parts = copy.copy(self._template), self._rebuild(outputs)
        distribution.distribution = parts if isinstance(distribution.distribution, list) else parts[0]
        flat = isinstance(distribution.distribution, td.Categorical)
        return _row_sums([distribution.log_prob(actions.flatten() if flat else actions.to(outputs.dtype))])

    def kl(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        pairs = zip(self._rebuild(old), self._rebuild(new), strict=True)
        return _row_sums([td.kl_divergence(_core(p), _core(q)) for p, q in pairs])

    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        return _row_sums([_core(part).entropy() for part in self._rebuild(outputs)])

    def score(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return _gradient(lambda x: self.log_prob(x, actions), outputs)

    def kl_gradient(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        return _gradient(lambda x: self.kl(old, x), new)

    def entropy_gradient(self, outputs: th.Tensor) -> th.Tensor:
        return _gradient(self.entropy, outputs)

    def fisher(self, outputs: th.Tensor) -> Product:
        def product(tangent: th.Tensor) -> th.Tensor:
            return th.autograd.functional.vhp(lambda x: self.kl(outputs, x).sum(), outputs, tangent)[1]

        return product


def family_of(distribution: Distribution) -> Family:
    parts = _parts(distribution)
    if is_stock(distribution, "log_prob"):
        if isinstance(parts[0], td.Normal):
            bijector = getattr(distribution, "bijector", None)
            return Gaussian(squashed=bijector is not None or isinstance(distribution, SquashedDiagGaussianDistribution))
        if isinstance(parts[0], td.Categorical):
            return Categorical([part.logits.shape[-1] for part in parts])
        if isinstance(parts[0], td.Bernoulli):
            return Bernoulli()
    return Custom(distribution)


def _parts(distribution: Distribution) -> list[Any]:
    """The independent torch distributions inside SB3's. sb3-contrib keeps its lists under another name."""
    inside = getattr(distribution, "distributions", None) or getattr(distribution, "distribution", None)
    parts = inside if isinstance(inside, list) else [inside]
    if not all(isinstance(part, td.Distribution) for part in parts):
        raise ValueError(
            f"{type(distribution).__name__}.distribution must hold a torch distribution, or a list of them: "
            "the KL is computed from it."
        )
    return parts


def _is_wrapper(part: Any) -> bool:
    return isinstance(part, td.Independent | td.TransformedDistribution) and not part.arg_constraints


def _core(part: Any) -> Any:
    return _core(part.base_dist) if _is_wrapper(part) else part


def _has_learned_transform(part: Any) -> bool:
    if not _is_wrapper(part):
        return False
    values = [value for transform in getattr(part, "transforms", ()) for value in vars(transform).values()]
    return any(getattr(value, "requires_grad", False) for value in values) or _has_learned_transform(part.base_dist)


def _parameter_names(core: Any) -> list[str]:
    names = set(core.arg_constraints)
    if "logits" in names:
        names -= {"probs"}
    if "scale_tril" in names:
        names -= {"covariance_matrix", "precision_matrix"}
    return sorted(names)


def _with_parameters(part: Any, values: Iterator[th.Tensor]) -> Any:
    if not _is_wrapper(part):
        return type(part)(**{name: next(values) for name in _parameter_names(part)})
    wrapper = copy.copy(part)
    wrapper.base_dist = _with_parameters(part.base_dist, values)
    return wrapper


def _row_sums(terms: list[th.Tensor]) -> th.Tensor:
    return th.cat([term.reshape(len(term), -1) for term in terms], dim=1).sum(1)


def _gradient(function: Product, outputs: th.Tensor) -> th.Tensor:
    return th.autograd.functional.vjp(lambda x: function(x).sum(), outputs)[1]
