"""The two ways of asking a policy for a step: through its own ``forward``, or on the fast path."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_trust.collect.runner import MlpRunner
from sb3_trust.compat.callbacks import on_step_with_distribution, set_distribution
from sb3_trust.compat.switches import unvalidated, without_onednn
from sb3_trust.networks.acted import Acted
from sb3_trust.networks.mlp.network import MlpNetwork
from sb3_trust.networks.parameters import Checkpoint
from sb3_trust.rollout.buffers import read
from sb3_trust.rollout.data import map_observations


class Situation(NamedTuple):
    """What the policy acts on."""

    observations: Any
    starts: Any
    lstm_states: Any
    masks: np.ndarray | None


class PolicyActor:
    """Calls the policy and the buffer as SB3 does."""

    acted: Acted | None = None

    def __init__(self, policy: Any) -> None:
        self.policy, self._device = policy, policy.device

    def is_current(self, policy: Any) -> bool:
        return policy is self.policy

    def tensors(self, observations: Any) -> Any:
        return map_observations(lambda array: th.as_tensor(array, device=self._device), observations)

    def _starts(self, starts: Any) -> th.Tensor:
        return th.as_tensor(starts, dtype=th.float32, device=self._device)

    def step(self, now: Situation) -> tuple[Any, np.ndarray, Any, Any, Any]:
        """The observations as tensors, and the actions, values, log-probabilities and next LSTM states."""
        tensors, recurrent = self.tensors(now.observations), now.lstm_states is not None
        memory = (now.lstm_states, self._starts(now.starts)) if recurrent else ()
        masks = {} if now.masks is None else {"action_masks": now.masks}
        with th.no_grad(), unvalidated(), without_onednn() if recurrent else contextlib.nullcontext():
            actions, values, log_probs, *states = self.policy(tensors, *memory, **masks)
        return tensors, actions.cpu().numpy(), values, log_probs, states[0] if recurrent else None

    def note(self, row: int, values: Any, log_probs: Any) -> None:
        """Is told what a row of the buffer will hold, where that is not what the step of the same number gave."""

    def on_step(self, callback: BaseCallback) -> bool:
        return callback.on_step()

    def values(self, observations: Any, starts: Any, lstm_states: Any, envs: Any = slice(None)) -> th.Tensor:
        """Of observations that are tensors already, in the environments ``envs``."""
        with th.no_grad():
            if lstm_states is None:
                return self.policy.predict_values(observations)
            states = tuple(state[:, envs].contiguous() for state in lstm_states.vf)
            with without_onednn():
                return self.policy.predict_values(observations, states, self._starts(starts))

    def store(
        self, buffer: Any, now: Situation, actions: np.ndarray, rewards: Any, values: Any, log_probs: Any
    ) -> None:
        extras = {"lstm_states": now.lstm_states, "action_masks": now.masks}
        extras = {name: value for name, value in extras.items() if value is not None}
        actions = actions.reshape(-1, 1) if actions.ndim == 1 else actions
        buffer.add(now.observations, actions, rewards, now.starts, values, log_probs, **extras)

    def finish(self, buffer: Any) -> None:
        """Complete a full buffer."""


class FastActor(PolicyActor):
    """Acts in NumPy. In SB3's own buffer, values and log-probabilities are computed in one batch at the end.

    If something may be ``watching``, they are computed at each step as well. The batch then replaces them only if
    the weights stayed put, and only where the buffer still holds them. So a callback that edits either is obeyed,
    and one that just looks leaves a seeded run exactly as it was.
    """

    def __init__(
        self, runner: MlpRunner, n_envs: int, n_steps: int, watching: bool, own_buffer: bool, whole: bool
    ) -> None:
        super().__init__(runner.mlp.policy)
        self._runner, self._noises = runner, runner.noises(n_envs)
        self._eager, self._own_buffer, self._whole = watching or not own_buffer, own_buffer, whole
        self._weights = Checkpoint(self.policy.parameters() if watching else ())
        self._computed: list[tuple[np.ndarray, np.ndarray]] = []
        self.acted = None if runner.mlp.flat else Acted(runner.mlp, n_steps * n_envs)

    def is_current(self, policy: Any) -> bool:
        return not self._eager or self._runner.mlp.structure.describes(policy)

    def step(self, now: Situation) -> tuple[Any, np.ndarray, Any, Any, Any]:
        actions = self._runner.act(now.observations, next(self._noises), now.masks)
        if self.acted:
            self.acted.add(now.observations, self._runner.features)
        if not self._eager:
            return None, actions, None, None, None
        self._latent, self._masks = self._runner.latent, now.masks
        values, log_probs = self._runner.values(now.observations, True), self._runner.log_probs(actions, now.masks)
        self._computed.append((values[:, 0].copy(), log_probs.copy()))
        return self.tensors(now.observations), actions, th.from_numpy(values), th.from_numpy(log_probs), None

    def note(self, row: int, values: Any, log_probs: Any) -> None:
        self._computed[row : row + 1] = [(values.numpy()[:, 0].copy(), log_probs.numpy().copy())]

    def on_step(self, callback: BaseCallback) -> bool:
        if not self._eager:
            return callback.on_step()
        return on_step_with_distribution(callback, self.policy, self._latent, self._masks)

    def values(self, observations: Any, starts: Any, lstm_states: Any, envs: Any = slice(None)) -> th.Tensor:
        return th.from_numpy(self._runner.values(map_observations(th.Tensor.numpy, observations)))

    def store(
        self, buffer: Any, now: Situation, actions: np.ndarray, rewards: Any, values: Any, log_probs: Any
    ) -> None:
        """What a stock buffer's ``add`` does."""
        if not self._own_buffer:
            return super().store(buffer, now, actions, rewards, values, log_probs)
        step, observations = buffer.pos, now.observations
        if isinstance(observations, dict):
            for key, array in buffer.observations.items():
                array[step] = observations[key].reshape(array.shape[1:])
        else:
            buffer.observations[step] = observations if observations.ndim > 1 else observations[:, None]
        buffer.actions[step] = actions if actions.ndim == 2 else actions.reshape(len(actions), -1)
        buffer.rewards[step], buffer.episode_starts[step] = rewards, now.starts
        if now.masks is not None:
            buffer.action_masks[step] = now.masks
        if self._eager:
            buffer.values[step], buffer.log_probs[step] = values.numpy().T, log_probs.numpy()
        buffer.pos, buffer.full = step + 1, step + 1 == buffer.buffer_size

    def finish(self, buffer: Any) -> None:
        if self._eager:
            with unvalidated():
                set_distribution(self.policy, self._latent, self._masks)
        if not (self._own_buffer and self._whole) or self._weights.displacement():
            return
        rollout = read(buffer, self._device)
        network = (self.acted and self.acted.network(self.policy, rollout)) or MlpNetwork(self._runner.mlp)
        # Small results kept between a CNN's large activations would fragment the heap.
        results, chunks = th.empty(2, rollout.size), rollout.chunks(network.chunk)
        with th.no_grad(), unvalidated():
            for out, chunk in zip(results.tensor_split(len(chunks), 1), chunks, strict=True):
                out[0], out[1] = (result.flatten() for result in network.evaluate(chunk))
        for index, target in enumerate((buffer.values, buffer.log_probs)):
            unedited = target == [pair[index] for pair in self._computed[: len(target)]] if self._eager else True
            np.copyto(target, results[index].numpy().reshape(target.shape), where=unedited)
