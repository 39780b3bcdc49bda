"""The ways of asking a policy for a step: through its own ``forward``, with or without memory, or on the fast path."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import obs_as_tensor

from sb3_trust.mlp.network import MlpNetwork
from sb3_trust.mlp.runner import MlpRunner, as_batch
from sb3_trust.policy.network import chunk_size
from sb3_trust.policy.samples import Samples
from sb3_trust.switches import unvalidated, without_onednn

Step = tuple[np.ndarray, th.Tensor, th.Tensor]
"""Actions, values and log-probabilities."""


class Agent:
    def __init__(self, model: Any) -> None:
        self.model, self.policy = model, model.policy

    def is_current(self) -> bool:
        return self.policy is self.model.policy

    def step(self, obs_tensor: Any, masks: np.ndarray | None) -> Step:
        with th.no_grad(), unvalidated():
            actions, values, log_probs = self._forward(obs_tensor, masks)
        return actions.cpu().numpy(), values, log_probs

    def _forward(self, obs_tensor: Any, masks: np.ndarray | None) -> Any:
        return self.policy(obs_tensor) if masks is None else self.policy(obs_tensor, action_masks=masks)

    def advance(self) -> dict[str, Any]:
        """Commit to the last step, and return what the buffer's ``add`` wants besides the usual."""
        return {}

    def terminal_value(self, observation: Any, env: int) -> float:
        with th.no_grad():
            return float(self.policy.predict_values(self.policy.obs_to_tensor(observation)[0]))

    def last_values(self) -> th.Tensor:
        with th.no_grad():
            return self.policy.predict_values(obs_as_tensor(self.model._last_obs, self.model.device))


class RecurrentAgent(Agent):
    states: Any

    def _starts(self) -> th.Tensor:
        return th.as_tensor(self.model._last_episode_starts, dtype=th.float32, device=self.model.device)

    def _forward(self, obs_tensor: Any, masks: np.ndarray | None) -> Any:
        with without_onednn():
            *step, self.states = self.policy(obs_tensor, self.model._last_lstm_states, self._starts())
        return step

    def advance(self) -> dict[str, Any]:
        before, self.model._last_lstm_states = self.model._last_lstm_states, self.states
        return {"lstm_states": before}

    def terminal_value(self, observation: Any, env: int) -> float:
        states = tuple(state[:, env : env + 1].contiguous() for state in self.states.vf)
        ongoing = th.zeros(1, device=self.model.device)
        with th.no_grad(), without_onednn():
            return float(self.policy.predict_values(self.policy.obs_to_tensor(observation)[0], states, ongoing))

    def last_values(self) -> th.Tensor:
        observations = obs_as_tensor(self.model._last_obs, self.model.device)
        with th.no_grad():
            return self.policy.predict_values(observations, self.states.vf, self._starts())


class StockAgent(Agent):
    """For SB3's own ``forward`` with no hooks, whose values and log-probabilities can wait for one batch at the end."""

    def act(self, masks: np.ndarray | None) -> np.ndarray:
        """Actions alone."""
        inputs = obs_as_tensor(self.model._last_obs, self.model.device), *([] if masks is None else [masks])
        with th.no_grad(), unvalidated():
            actions = self.policy.get_distribution(*inputs).get_actions()
        return actions.cpu().numpy().reshape(-1, *self.policy.action_space.shape)

    def _evaluate(self, samples: Samples) -> list[tuple[th.Tensor, th.Tensor]]:
        chunk = min(chunk_size(8 * spaces.flatdim(self.policy.observation_space)), 256)
        return [samples.evaluate_actions(batch) for batch in samples.chunks(chunk)]

    def complete(self, buffer: Any, stored: bool) -> None:
        """Compute the values and log-probabilities of a full buffer.

        Those already ``stored`` step by step are replaced where they differ by rounding alone. So a callback that
        only watches leaves a seeded run exactly as it was, and one that edits the weights or the buffer is obeyed.
        """
        with th.no_grad():
            results = zip(*self._evaluate(Samples(self.policy, buffer)), strict=True)
        for target, chunks in zip((buffer.values, buffer.log_probs), results, strict=True):
            array = th.cat(chunks).cpu().numpy().reshape(target.shape)
            np.copyto(target, array, where=np.abs(target - array) <= 1e-4 * np.abs(array).max() if stored else True)


class FastAgent(StockAgent):
    def __init__(self, model: Any, runner: MlpRunner) -> None:
        super().__init__(model)
        self._runner, self._noises = runner, runner.noises(model.n_envs)

    def is_current(self) -> bool:
        return super().is_current() and self._runner.mlp.is_current()

    def act(self, masks: np.ndarray | None) -> np.ndarray:
        return self._runner.act(self.model._last_obs, next(self._noises), masks)

    def step(self, obs_tensor: Any, masks: np.ndarray | None) -> Step:
        actions = self.act(masks)
        return actions, th.from_numpy(self._runner.values(self.model._last_obs)), self._runner.log_probs(actions, masks)

    def terminal_value(self, observation: Any, env: int) -> float:
        return self._runner.values(as_batch(observation)).item()

    def last_values(self) -> th.Tensor:
        return th.from_numpy(self._runner.values(self.model._last_obs))

    def _evaluate(self, samples: Samples) -> list[tuple[th.Tensor, th.Tensor]]:
        if not self._runner.mlp.flat:
            return super()._evaluate(samples)
        network, head = MlpNetwork(self._runner.mlp, samples), self._runner.mlp.head
        return [
            (network.critic(batch, {}).outputs, head.log_prob(network.outputs(batch), samples.actions[batch.rows]))
            for batch in samples.chunks(network.chunk)
        ]
