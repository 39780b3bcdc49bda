"""The fast path's side of collection and of ``predict``."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_trust.collect.actions import env_actions
from sb3_trust.compat.switches import one_thread
from sb3_trust.finite import all_finite
from sb3_trust.hybrid.layout import only
from sb3_trust.networks.mlp.view import Mlp
from sb3_trust.rollout.data import map_observations

_NOISE_BLOCK = 1 << 14
"""About how many random numbers are drawn at a time. They come from torch's generator, which SB3 seeds."""


class MlpRunner:
    def __init__(self, mlp: Mlp) -> None:
        self.mlp, self.uses = mlp, itertools.count()
        self._features, self._step, self._act = mlp.features, mlp.actor.step, mlp.head.act
        self._shape, self._width = mlp.policy.action_space.shape, mlp.policy.action_net.out_features
        self._to_env = env_actions(mlp.policy)
        space = mlp.policy.observation_space
        self._shapes = (
            {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
        )

    def noises(self, n_envs: int) -> Iterator[np.ndarray]:
        """Noise for one step after another."""
        while True:
            with one_thread(True):
                block = self.mlp.head.noise(max(_NOISE_BLOCK // max(n_envs * self._width, 32), 1), n_envs, self._width)
            yield from block

    def act(self, observations: Any, noise: np.ndarray | None, masks: np.ndarray | None) -> np.ndarray:
        self.features = self._features(observations)
        latent, last = self._step(self.features)
        actions = self._act(latent, last, noise, masks)
        self.latent, self._last = latent, last
        return actions if actions.shape[1:] == self._shape else actions.reshape(-1, *self._shape)

    def log_probs(self, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Of the actions that ``act`` just returned."""
        return self.mlp.head.step_log_prob(self.latent, self._last, actions.reshape(len(actions), -1), masks)

    def values(self, observations: Any, just_acted: bool = False) -> np.ndarray:
        known = just_acted and self.mlp.shared
        return self.mlp.critic.step(self.features if known else self.mlp.critic_features(observations))[1]

    def predict(self, observation: Any, deterministic: bool, masks: np.ndarray | None) -> Any:
        """As the policy's ``predict``. Input that is not plainly right gives None, and is left to SB3 to judge."""
        if isinstance(self._shapes, dict):
            if not isinstance(observation, dict) or observation.keys() != self._shapes.keys():
                return None
            leading = {_leading(observation[key], shape) for key, shape in self._shapes.items()}
        else:
            leading = {_leading(observation, self._shapes)}
        count = leading.pop()
        if leading or count is None or not all_finite(observation):
            return None
        if masks is not None and len(masks) not in (1, count):
            return None
        if not count:
            observation = map_observations(lambda array: np.asarray(array)[None], observation)
        noise = None if deterministic else self.mlp.head.noise(count or 1, self._width)
        actions = self._to_env(self.act(observation, noise, masks))
        if not all_finite(self._last):
            return None
        return actions if count else only(actions)


def _leading(observation: Any, shape: Any) -> int | None:
    """0 for one observation, the size of a batch of them, or None for anything else."""
    if type(observation) is int or isinstance(observation, np.integer):
        return 0 if shape == () else None
    if type(observation) is not np.ndarray or observation.dtype.kind not in "fiub":
        return None
    if observation.shape == shape:
        return 0
    return len(observation) or None if observation.ndim and observation.shape[1:] == shape else None
