"""From the actor's last layer to actions (in NumPy), and to a family's outputs with their derivatives (in torch).

Each head samples by adding noise to the last layer, so the deterministic action is the one without noise.
"""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.distributions import (
    BernoulliDistribution,
    CategoricalDistribution,
    DiagGaussianDistribution,
    MultiCategoricalDistribution,
    StateDependentNoiseDistribution,
)

from sb3_trust.hybrid.distribution import IMPOSSIBLE, HybridDistribution
from sb3_trust.networks.families import Bernoulli, Categorical, Family, Gaussian, Hybrid
from sb3_trust.networks.parameters import Parts


class Head:
    """Passes the last layer through. ``trace`` ends with the last hidden layer and the last layer."""

    family: Family
    parameters: tuple[th.Tensor, ...] = ()

    def noise(self, *shape: int) -> np.ndarray:
        raise NotImplementedError

    def act(self, latent: np.ndarray, last: np.ndarray, noise: np.ndarray | None, masks: Any) -> np.ndarray:
        raise NotImplementedError

    def outputs(self, trace: list[th.Tensor], masks: th.Tensor | None) -> th.Tensor:
        return trace[-1] if masks is None else trace[-1].where(masks, IMPOSSIBLE)

    def log_prob(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """As SB3 reports it."""
        return self.family.log_prob(outputs, self.family.encode(actions))

    def step_log_prob(self, latent: np.ndarray, last: np.ndarray, actions: np.ndarray, masks: Any) -> np.ndarray:
        """The same for one step. The commonest heads stay in NumPy: torch's calls would take a third of the step."""
        trace, rows = [th.from_numpy(latent), th.from_numpy(last)], th.from_numpy(actions)
        with th.no_grad():
            return self.log_prob(self.outputs(trace, None if masks is None else th.from_numpy(masks)), rows).numpy()

    def pull(self, trace: list[th.Tensor], cotangent: th.Tensor, into: Parts) -> tuple[th.Tensor, th.Tensor | None]:
        """The cotangents of the last layer and, if the head reads it, of the last hidden layer."""
        return cotangent, None

    def push(self, trace: list[th.Tensor], latent: th.Tensor | None, last: th.Tensor, direction: Parts) -> th.Tensor:
        return last


class CategoricalHead(Head):
    def __init__(self, sizes: list[int]) -> None:
        self.family = Categorical(sizes)
        counts = np.array(sizes)[:, None]
        # Short choices are padded with their last option, and argmax prefers the first of equals.
        self._columns = counts.cumsum(0) - counts + np.minimum(np.arange(max(sizes)), counts - 1)

    def noise(self, *shape: int) -> np.ndarray:
        """Gumbel noise: the largest noisy logit is a sample of the softmax."""
        return th.rand(shape, dtype=th.float64).log_().neg_().log_().neg_().float().numpy()

    def act(self, latent: np.ndarray, last: np.ndarray, noise: np.ndarray | None, masks: Any) -> np.ndarray:
        scores = last if noise is None else last + noise
        if masks is not None:
            scores = np.where(masks, scores, -np.inf)
        return scores.argmax(1) if len(self._columns) == 1 else scores.take(self._columns, axis=1).argmax(2)

    def step_log_prob(self, latent: np.ndarray, last: np.ndarray, actions: np.ndarray, masks: Any) -> np.ndarray:
        if len(self._columns) > 1 or masks is not None:
            return super().step_log_prob(latent, last, actions, masks)
        return last[np.arange(len(last)), actions[:, 0]] - np.logaddexp.reduce(last, axis=1)


class BernoulliHead(Head):
    family = Bernoulli()

    def noise(self, *shape: int) -> np.ndarray:
        return th.rand(shape, dtype=th.float64).logit_().float().numpy()

    def act(self, latent: np.ndarray, last: np.ndarray, noise: np.ndarray | None, masks: Any) -> np.ndarray:
        return ((last if noise is None else last + noise) > 0).astype(np.float32)


class GaussianHead(Head):
    family: Family = Gaussian(squashed=False)

    def __init__(self, log_std: th.Tensor) -> None:
        self.parameters, self._log_std, self._array = (log_std,), log_std, log_std.detach().numpy()[None]

    def noise(self, *shape: int) -> np.ndarray:
        return th.randn(shape).numpy()

    def act(self, latent: np.ndarray, last: np.ndarray, noise: np.ndarray | None, masks: Any) -> np.ndarray:
        return last if noise is None else last + noise * np.exp(self._array)

    def step_log_prob(self, latent: np.ndarray, last: np.ndarray, actions: np.ndarray, masks: Any) -> np.ndarray:
        z = (actions - last) / np.exp(self._array)
        return np.add.reduce(-0.5 * (z * z + math.log(2 * math.pi)) - self._array, axis=1)

    def outputs(self, trace: list[th.Tensor], masks: th.Tensor | None) -> th.Tensor:
        return th.cat([trace[-1], self._log_std.expand(len(trace[-1]), -1)], dim=1)

    def pull(self, trace: list[th.Tensor], cotangent: th.Tensor, into: Parts) -> tuple[th.Tensor, th.Tensor | None]:
        width = trace[-1].shape[1]
        if self._log_std in into:
            into[self._log_std].add_(cotangent[:, width:].sum(0))
        return cotangent[:, :width], None

    def push(self, trace: list[th.Tensor], latent: th.Tensor | None, last: th.Tensor, direction: Parts) -> th.Tensor:
        change = direction.get(self._log_std, last.new_zeros(()))
        return th.cat([last, change.expand(len(last), len(self._log_std))], dim=1)


class HybridHead(GaussianHead):
    """The last layer holds the logits, and then the means."""

    def __init__(self, log_std: th.Tensor, sizes: list[int]) -> None:
        super().__init__(log_std)
        self.family, self._choices = Hybrid(sizes), CategoricalHead(sizes)
        self._cut, self._n_choices = sum(sizes), len(sizes)
        self._logits, self._means = np.s_[:, : self._cut], np.s_[:, self._cut :]
        self._chosen = 0 if len(sizes) == 1 else slice(len(sizes))
        # The logits' noise has a scale of 1, so one product serves both parts.
        self._scale = np.ones((1, self._cut + len(log_std)), np.float32)

    def noise(self, *shape: int) -> np.ndarray:
        parts = self._choices.noise(*shape[:-1], self._cut), super().noise(*shape[:-1], len(self._log_std))
        return np.concatenate(parts, axis=-1)

    def act(self, latent: np.ndarray, last: np.ndarray, noise: np.ndarray | None, masks: Any) -> np.ndarray:
        np.exp(self._array, self._scale[self._means])
        scores = last.copy() if noise is None else last + noise * self._scale
        # The choices are written over the last logits, just before the continuous entries.
        actions = scores[:, self._cut - self._n_choices :]
        actions[:, self._chosen] = self._choices.act(latent, scores[self._logits], None, masks)
        return actions

    def step_log_prob(self, latent: np.ndarray, last: np.ndarray, actions: np.ndarray, masks: Any) -> np.ndarray:
        choices, entries = actions[:, : self._n_choices].astype(np.int64), actions[:, self._n_choices :]
        continuous = super().step_log_prob(latent, last[self._means], entries, None)
        return continuous + self._choices.step_log_prob(latent, last[self._logits], choices, masks)

    def outputs(self, trace: list[th.Tensor], masks: th.Tensor | None) -> th.Tensor:
        outputs = super().outputs(trace, None)
        if masks is not None:
            outputs[self._logits].masked_fill_(~masks, IMPOSSIBLE)
        return outputs


class StateDependentHead(Head):
    """gSDE: the variance is latent²·std² + ε, and the noise is the latent times a matrix that SB3 draws."""

    def __init__(self, log_std: th.Tensor, distribution: StateDependentNoiseDistribution) -> None:
        self.parameters, self._log_std, self._distribution = (log_std,), log_std, distribution
        self.family = Gaussian(squashed=distribution.bijector is not None)

    def noise(self, *shape: int) -> np.ndarray:
        return np.empty((*shape[:-1], 0))

    def act(self, latent: np.ndarray, last: np.ndarray, noise: np.ndarray | None, masks: Any) -> np.ndarray:
        if noise is not None:
            matrices = self._distribution.exploration_matrices
            if len(latent) > 1 and len(latent) == len(matrices):
                last = last + (latent[:, None] @ matrices.detach().numpy())[:, 0]
            else:
                last = last + latent.dot(self._distribution.exploration_mat.detach().numpy())
        return last if self._distribution.bijector is None else np.tanh(last)

    def _variance(self, latent: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The variance of the actions, and of the noise matrix."""
        squares = self._distribution.get_std(self._log_std).square()
        return latent.square().mm(squares).add_(self._distribution.epsilon), squares

    def _slope(self, squares: th.Tensor) -> th.Tensor:
        """Half the derivative of ``squares`` in log std."""
        if not self._distribution.use_expln:
            return squares
        above = squares.sqrt() / (1 + self._distribution.epsilon + self._log_std)
        return th.where(self._log_std > 0, above, squares)

    def outputs(self, trace: list[th.Tensor], masks: th.Tensor | None) -> th.Tensor:
        return th.cat([trace[-1], 0.5 * self._variance(trace[-2])[0].log()], dim=1)

    def log_prob(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        log_prob, bijector = super().log_prob(outputs, actions), self._distribution.bijector
        if bijector is not None:
            log_prob -= bijector.log_prob_correction(self.family.encode(actions)).sum(1)
        return log_prob

    def pull(self, trace: list[th.Tensor], cotangent: th.Tensor, into: Parts) -> tuple[th.Tensor, th.Tensor | None]:
        latent, (mean, log_std) = trace[-2], cotangent.chunk(2, dim=1)
        variance, squares = self._variance(latent)
        log_std = log_std / variance
        if self._log_std in into:
            gradient = latent.square().T.mm(log_std) * self._slope(squares)
            into[self._log_std].add_(gradient.sum_to_size(self._log_std.shape))
        return mean, log_std.mm(squares.T).mul_(latent)

    def push(self, trace: list[th.Tensor], latent: th.Tensor | None, last: th.Tensor, direction: Parts) -> th.Tensor:
        variance, squares = self._variance(trace[-2])
        change = th.zeros_like(last) if latent is None else (trace[-2] * latent).mm(squares)
        if self._log_std in direction:
            change.addmm_(trace[-2].square(), self._slope(squares) * direction[self._log_std])
        return th.cat([last, change / variance], dim=1)


_MASKABLE = {
    f"sb3_contrib.common.maskable.distributions.Maskable{name}Distribution"
    for name in ("Categorical", "MultiCategorical", "Bernoulli")
}


def head_of(policy: Any) -> Head | None:
    distribution = policy.action_dist
    kind = type(distribution)
    if kind is DiagGaussianDistribution and _is_parameter(policy.log_std, dimensions=1, length=distribution.action_dim):
        return GaussianHead(policy.log_std)
    if kind is StateDependentNoiseDistribution and _is_parameter(policy.log_std, 2, distribution.latent_sde_dim):
        return StateDependentHead(policy.log_std, distribution)
    if kind is HybridDistribution and _is_parameter(policy.log_std, 1, distribution.gaussian.action_dim):
        return HybridHead(policy.log_std, distribution.action_dims)
    if kind is BernoulliDistribution:
        return BernoulliHead()
    if (
        kind in (CategoricalDistribution, MultiCategoricalDistribution)
        or f"{kind.__module__}.{kind.__name__}" in _MASKABLE
    ):
        sizes = distribution.action_dims if hasattr(distribution, "action_dims") else [distribution.action_dim]
        return CategoricalHead([int(size) for size in sizes])
    return None


def _is_parameter(log_std: Any, dimensions: int, length: int) -> bool:
    return type(log_std) is th.nn.Parameter and log_std.dim() == dimensions and len(log_std) == length
