"""The distribution of actions that have both discrete and continuous parts."""

from typing import Any

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution, MultiCategoricalDistribution

IMPOSSIBLE = -1e8
"""The logit of a masked action, as in sb3-contrib. It is finite, so that 0·logit is 0."""


class HybridDistribution(MultiCategoricalDistribution):
    """Independent choices and a diagonal Gaussian, over flat actions. The last layer gives the logits, then the means.

    It subclasses SB3's distribution of choices so that SB3's policies hand it their last layer. They hand over nothing
    else, so it reads ``log_std`` from the policy.
    """

    def __init__(self, policy: Any, sizes: list[int], n_continuous: int) -> None:
        super().__init__(sizes)
        self.policy = policy
        self.choices, self.gaussian = MultiCategoricalDistribution(sizes), DiagGaussianDistribution(n_continuous)

    def proba_distribution(self, action_logits: th.Tensor) -> HybridDistribution:
        self._logits, mean = action_logits.split([sum(self.action_dims), self.gaussian.action_dim], dim=1)
        self.gaussian.proba_distribution(mean, self.policy.log_std)
        self.apply_masking(None)
        return self

    def apply_masking(self, masks: Any) -> None:
        """As in sb3-contrib: ``masks`` has an entry for each option of each choice, and None lifts the mask."""
        logits = self._logits
        if masks is not None:
            logits = logits.where(th.as_tensor(masks, device=logits.device).bool().reshape(logits.shape), IMPOSSIBLE)
        parts: list[Any] = [*self.choices.proba_distribution(logits).distribution, self.gaussian.distribution]
        self.distribution = parts

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        choices, entries = actions.split([len(self.action_dims), self.gaussian.action_dim], dim=1)
        return self.choices.log_prob(choices.long()) + self.gaussian.log_prob(entries)

    def entropy(self) -> th.Tensor:
        return self.choices.entropy() + self.gaussian.distribution.entropy().sum(1)

    def sample(self) -> th.Tensor:
        return _join(self.choices.sample(), self.gaussian.sample())

    def mode(self) -> th.Tensor:
        return _join(self.choices.mode(), self.gaussian.mode())


def _join(choices: th.Tensor, entries: th.Tensor) -> th.Tensor:
    return th.cat([choices.to(entries.dtype), entries], dim=1)
