"""Which family a policy's distribution belongs to, and the family of those that users write."""

import copy
from collections.abc import Iterator
from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution, SquashedDiagGaussianDistribution
from torch import distributions as td

from sb3_trust.compat.stock import is_stock
from sb3_trust.hybrid.distribution import IMPOSSIBLE, HybridDistribution
from sb3_trust.networks.families import Bernoulli, Categorical, Family, Gaussian, Hybrid, Product, parts_of


class Custom(Family):
    """A user's distribution, built on any torch distributions that have a registered KL. Autograd does the rest."""

    def __init__(self, distribution: Distribution) -> None:
        self._template = copy.copy(distribution)
        self._shapes = [value.shape[1:] for value in self._values(distribution)]
        if any(map(_has_learned_transform, parts_of(distribution))):
            raise ValueError("The policy's TransformedDistribution has transforms that learn, so it has no exact KL.")
        for core in map(_core, parts_of(distribution)):
            try:
                td.kl_divergence(core, core)
            except NotImplementedError as error:
                raise ValueError(
                    f"The policy's {type(core).__name__} distribution has no exact KL, which a trust region needs. "
                    "Add one with torch.distributions.kl.register_kl."
                ) from error

    @staticmethod
    def _values(distribution: Distribution) -> list[th.Tensor]:
        return [getattr(core, name) for core in map(_core, parts_of(distribution)) for name in _parameter_names(core)]

    def _rebuild(self, outputs: th.Tensor) -> list[Any]:
        columns = outputs.split([shape.numel() for shape in self._shapes], dim=1)
        values = (column.reshape(-1, *shape) for column, shape in zip(columns, self._shapes, strict=True))
        return [_with_parameters(part, values) for part in parts_of(self._template)]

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
    parts = parts_of(distribution)
    if is_stock(distribution, "log_prob"):
        if isinstance(distribution, HybridDistribution):
            return Hybrid(distribution.action_dims)
        if isinstance(parts[0], td.Normal):
            bijector = getattr(distribution, "bijector", None)
            return Gaussian(squashed=bijector is not None or isinstance(distribution, SquashedDiagGaussianDistribution))
        if isinstance(parts[0], td.Categorical):
            return Categorical([part.logits.shape[-1] for part in parts])
        if isinstance(parts[0], td.Bernoulli):
            return Bernoulli()
    return Custom(distribution)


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
