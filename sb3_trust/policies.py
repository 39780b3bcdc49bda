"""LSTM policies that obey action masks. They need the contrib extra.

Zips name these classes by this module, so they must stay in it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution
from sb3_contrib.common.recurrent.policies import (
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
)
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.distributions import CategoricalDistribution, Distribution
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule

from sb3_trust.hybrid.layout import ActionLayout

__all__ = [
    "MaskableRecurrentActorCriticCnnPolicy",
    "MaskableRecurrentActorCriticPolicy",
    "MaskableRecurrentMultiInputActorCriticPolicy",
]


class MaskableRecurrentActorCriticPolicy(RecurrentActorCriticPolicy):
    """``MaskableMlpLstmPolicy``: RecurrentPPO's policy, whose methods also take MaskablePPO's ``action_masks``."""

    action_dist: Any
    _masks: Any = None

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        extractor = super().make_features_extractor()
        extractor._features_dim = int(extractor.features_dim)  # torch's LSTM refuses SB3's NumPy integers.
        return extractor

    def _build(self, lr_schedule: Schedule) -> None:
        # SB3 builds a last layer only for its own distributions.
        self.action_dist = CategoricalDistribution(sum(ActionLayout(self.action_space).sizes))
        super()._build(lr_schedule)
        self.action_dist = make_masked_proba_distribution(self.action_space)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("shared_lstm", "enable_critic_lstm", "lstm_kwargs")}
        sizes = {"lstm_hidden_size": self.lstm_actor.hidden_size, "n_lstm_layers": self.lstm_actor.num_layers}
        return super()._get_constructor_parameters() | own | sizes

    @contextlib.contextmanager
    def _masked(self, masks: Any) -> Iterator[None]:
        """The inherited methods call one another without masks, so those of an outer call stay in force."""
        outer = self._masks
        self._masks = outer if masks is None else masks
        try:
            yield
        finally:
            self._masks = outer

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Distribution:
        distribution = self.action_dist.proba_distribution(action_logits=self.action_net(latent_pi))
        if self._masks is not None:
            distribution.apply_masking(self._masks)
        return distribution

    def forward(  # type: ignore[override]
        self,
        obs: th.Tensor,
        lstm_states: RNNStates,
        episode_starts: th.Tensor,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor, RNNStates]:
        with self._masked(action_masks):
            return super().forward(obs, lstm_states, episode_starts, deterministic)

    def get_distribution(  # type: ignore[override]
        self, obs: th.Tensor, lstm_states: Any, episode_starts: th.Tensor, action_masks: Any = None
    ) -> tuple[Distribution, tuple[th.Tensor, ...]]:
        with self._masked(action_masks):
            return super().get_distribution(obs, lstm_states, episode_starts)

    def evaluate_actions(  # type: ignore[override]
        self, obs: th.Tensor, actions: Any, lstm_states: RNNStates, episode_starts: th.Tensor, action_masks: Any = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        with self._masked(action_masks):
            return super().evaluate_actions(obs, actions, lstm_states, episode_starts)

    def _predict(self, *args: Any, action_masks: Any = None, **kwargs: Any) -> Any:
        with self._masked(action_masks):
            return super()._predict(*args, **kwargs)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        with self._masked(action_masks):
            return super().predict(observation, state, episode_start, deterministic)


class MaskableRecurrentActorCriticCnnPolicy(MaskableRecurrentActorCriticPolicy, RecurrentActorCriticCnnPolicy):
    """``MaskableCnnLstmPolicy``, for images."""


class MaskableRecurrentMultiInputActorCriticPolicy(
    MaskableRecurrentActorCriticPolicy, RecurrentMultiInputActorCriticPolicy
):
    """``MaskableMultiInputLstmPolicy``, for Dict observations."""
