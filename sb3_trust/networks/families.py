"""Action distributions as functions of one matrix of *outputs*, with a row of parameters for each state.

Outputs are a snapshot, which SB3's distribution objects are not: it reuses and mutates them. Everything is summed
over action dimensions, and every gradient is with respect to the outputs, row by row.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution, TanhBijector
from torch import distributions as td
from torch.nn.functional import logsigmoid, pad

from sb3_trust.hybrid.distribution import IMPOSSIBLE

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

    def log_units(self, outputs: th.Tensor) -> th.Tensor | None:
        """For each output of the actor's last layer, the log of the unit to measure it in. None if all are logits."""
        return None


class Gaussian(Family):
    """Outputs are [mean, log std]. Squashing is a bijection, so it changes neither ratios nor KLs."""

    def __init__(self, squashed: bool) -> None:
        self.squashed = squashed

    def outputs(self, distribution: Distribution) -> th.Tensor:
        (normal,) = parts_of(distribution)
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

    def log_units(self, outputs: th.Tensor) -> th.Tensor:
        """A mean is measured in standard deviations."""
        return outputs.chunk(2, dim=1)[1]


class Logits(Family):
    """Outputs are logits: the natural parameters, for which several gradients take one form."""

    @abstractmethod
    def probs(self, outputs: th.Tensor) -> th.Tensor: ...

    def outputs(self, distribution: Distribution) -> th.Tensor:
        return th.cat([part.logits for part in parts_of(distribution)], dim=1).clamp(IMPOSSIBLE, -IMPOSSIBLE)

    def kl_gradient(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        return self.probs(new) - self.probs(old)

    def entropy_gradient(self, outputs: th.Tensor) -> th.Tensor:
        return -self.fisher(outputs)(outputs)

    def largest_entropy(self, outputs: th.Tensor) -> th.Tensor:
        """That of a uniform draw among the allowed actions."""
        return self.entropy(outputs.where(outputs.abs() > -IMPOSSIBLE / 2, 0))


class Categorical(Logits):
    """One or more independent choices, with their logits side by side."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self._runs = [(size, len(list(run))) for size, run in itertools.groupby(sizes)]

    def _by_choice(self, function: Callable[..., th.Tensor], *matrices: th.Tensor) -> th.Tensor:
        """Apply ``function`` to blocks whose axis 1 holds one choice's options.

        torch is slow along a short last axis, so there the blocks are (choices, options, rows).
        """
        results, start = [], 0
        for size, count in self._runs:
            columns = [matrix[:, start : start + size * count] for matrix in matrices]
            if size < 32:
                results.append(function(*(x.T.reshape(count, size, -1) for x in columns)).flatten(0, 1).T)
            else:
                results.append(function(*(x.reshape(-1, size) for x in columns)).view(-1, size * count))
            start += size * count
        return results[0] if len(results) == 1 else th.cat(results, dim=1)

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


class Bernoulli(Logits):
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


class Hybrid(Family):
    """Independent choices and a Gaussian. Outputs are [logits, mean, log std], and actions are [choices, entries]."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._choices, self._gaussian = Categorical(sizes), Gaussian(squashed=False)
        self._n_logits, self._n_choices = sum(sizes), len(sizes)

    def _both(self, method: str, *outputs: th.Tensor, actions: th.Tensor | None = None) -> tuple[Any, Any]:
        """What the method of this name gives for the choices, and for the Gaussian."""
        first, second = [x[:, : self._n_logits] for x in outputs], [x[:, self._n_logits :] for x in outputs]
        if actions is not None:
            first.append(actions[:, : self._n_choices].long())
            second.append(actions[:, self._n_choices :])
        return getattr(self._choices, method)(*first), getattr(self._gaussian, method)(*second)

    def outputs(self, distribution: Any) -> th.Tensor:
        return th.cat([self._choices.outputs(distribution.choices), self._gaussian.outputs(distribution.gaussian)], 1)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return th.cat([part.float() for part in self._both("encode", actions=actions)], dim=1)

    def log_prob(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return th.add(*self._both("log_prob", outputs, actions=actions))

    def score(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return th.cat(self._both("score", outputs, actions=actions), dim=1)

    def kl(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        return th.add(*self._both("kl", old, new))

    def kl_gradient(self, old: th.Tensor, new: th.Tensor) -> th.Tensor:
        return th.cat(self._both("kl_gradient", old, new), dim=1)

    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        return th.add(*self._both("entropy", outputs))

    def entropy_gradient(self, outputs: th.Tensor) -> th.Tensor:
        return th.cat(self._both("entropy_gradient", outputs), dim=1)

    def fisher(self, outputs: th.Tensor) -> Product:
        (choices, gaussian), cut = self._both("fisher", outputs), self._n_logits
        return lambda tangent: th.cat([choices(tangent[:, :cut]), gaussian(tangent[:, cut:])], dim=1)

    def log_units(self, outputs: th.Tensor) -> th.Tensor:
        return pad(self._both("log_units", outputs)[1], (self._n_logits, 0))


def parts_of(distribution: Distribution) -> list[Any]:
    """The independent torch distributions inside SB3's. sb3-contrib keeps its lists under another name."""
    inside = getattr(distribution, "distributions", None) or getattr(distribution, "distribution", None)
    parts = inside if isinstance(inside, list) else [inside]
    if not all(isinstance(part, td.Distribution) for part in parts):
        raise ValueError(
            f"{type(distribution).__name__}.distribution must hold a torch distribution, or a list of them: "
            "the KL is computed from it."
        )
    return parts
