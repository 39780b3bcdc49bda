"""Calling a policy's own methods on a batch, with its masks and LSTM states, and differentiating the results."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution
from torch import nn

from sb3_trust.compat.stock import is_stock
from sb3_trust.compat.switches import same_noise, setting
from sb3_trust.networks.convolutions import channels_last
from sb3_trust.networks.parameters import Parts
from sb3_trust.rollout.data import Batch, Rollout, map_observations
from sb3_trust.rollout.sequences import Sequences, States


class PolicyCalls:
    """Results have a row for each of the batch's inputs, padding included."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.trainable: list[th.Tensor] = [p for p in policy.parameters() if p.requires_grad]
        self.has_rnn = any(isinstance(module, nn.RNNBase) for module in policy.modules())
        self.has_convolutions = any(isinstance(module, nn.Conv2d) for module in policy.modules())
        self.channels_last = False

    def _inputs(self, batch: Batch) -> Any:
        return map_observations(channels_last, batch.tensors()) if self.channels_last else batch.tensors()

    def arguments(self, batch: Batch) -> dict[str, Any]:
        """What ``evaluate_actions`` takes besides observations and actions."""
        masks = batch.masks()
        return {} if masks is None else {"action_masks": masks}

    def actions(self, batch: Batch) -> th.Tensor:
        actions = batch.padded(batch.rollout.actions).float()
        return actions.long().flatten() if self.policy.action_space.shape == () else actions

    def evaluate_actions(self, batch: Batch) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        """Values, log-probabilities and entropies."""
        return self.policy.evaluate_actions(self._inputs(batch), self.actions(batch), **self.arguments(batch))[:3]

    def distribution(self, batch: Batch) -> Distribution:
        inherited = is_stock(self.policy, "get_distribution") or not hasattr(self.policy, "get_distribution")
        if inherited and not is_stock(self.policy, "evaluate_actions"):
            # Written for PPO, which never calls get_distribution: the inherited one may not be what acts.
            self.evaluate_actions(batch)
            return self.policy.action_dist
        return self.policy.get_distribution(self._inputs(batch), **self.arguments(batch))

    def values(self, batch: Batch) -> th.Tensor:
        return self.policy.predict_values(self._inputs(batch))

    def has_own_entropy(self) -> bool:
        distribution = getattr(self.policy, "action_dist", None)
        return not (is_stock(self.policy, "evaluate_actions") and is_stock(distribution, "entropy"))

    def check_distribution(self, rollout: Rollout) -> None:
        """A KL of any distribution but the one that scores the actions would be false."""
        if is_stock(self.policy, "evaluate_actions", "get_distribution"):
            return
        batch = rollout.probe(16)
        with self.same_noise(batch):
            expected = self.evaluate_actions(batch)[1].flatten()
        try:
            with self.same_noise(batch):
                found = self.distribution(batch).log_prob(self.actions(batch)).flatten()
            th.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        except (AssertionError, AttributeError, RuntimeError) as error:
            raise ValueError(
                f"{type(self.policy).__name__}.evaluate_actions does not use the distribution that the policy exposes, "
                "so its KL cannot be measured. Give the policy a get_distribution(obs) that returns the one it acts by."
            ) from error

    @staticmethod
    def same_noise(batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Whatever is random gets the same numbers each time that it sees this batch."""
        return same_noise(batch.rollout.seed + int(batch.inputs.flat[0]), batch.rollout.device)

    def recorded[T](self, function: Callable[[Batch], T], batch: Batch) -> T:
        """``function(batch)`` with its graph."""
        with th.enable_grad(), contextlib.ExitStack() as stack:
            if self.has_rnn:  # cuDNN's RNNs have no backward pass in eval mode.
                stack.enter_context(setting(th.backends.cudnn, "enabled", False))
            distribution = getattr(self.policy, "action_dist", None)
            if hasattr(distribution, "learn_features"):  # SB3 hides from autograd that the actor moves gSDE's variance.
                stack.enter_context(setting(distribution, "learn_features", True))
            return function(batch)

    def gradients(self, outputs: th.Tensor, cotangent: th.Tensor, keep: bool = False) -> Parts:
        """Through ``backward``, as PPO goes: some layers do not support ``autograd.grad``."""
        for parameter in self.trainable:
            parameter.grad = None
        if outputs.requires_grad:
            outputs.backward(cotangent.to(outputs.dtype), retain_graph=keep)
        gradients = {parameter: parameter.grad for parameter in self.trainable if parameter.grad is not None}
        for parameter in gradients:
            parameter.grad = None
        return gradients

    def pull(self, outputs: th.Tensor, cotangent: th.Tensor, into: Parts, keep: bool = False) -> None:
        for parameter, gradient in self.gradients(outputs, cotangent, keep).items():
            if parameter in into:
                into[parameter].add_(gradient)

    @contextlib.contextmanager
    def frozen(self, parameters: list[th.Tensor]) -> Iterator[None]:
        try:
            for parameter in parameters:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in parameters:
                parameter.requires_grad_(True)


class RecurrentCalls(PolicyCalls):
    """Gradients stop where an episode was cut, but the actor's state does not.

    Each piece starts from the state in which the piece before it ended, so a pass over the rollout's chunks replays
    the whole episode under the present weights.
    """

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        self._carried: dict[int, States] = {}

    def _actor_states(self, batch: Batch) -> States:
        states = batch.rollout.first_states("pi", batch)
        for position, row in enumerate(batch.inputs[:, 0].tolist()):
            if row in self._carried:
                states[0][:, position], states[1][:, position] = self._carried[row]
        return states

    def _starts(self, batch: Batch) -> th.Tensor:
        # With no episode start inside a sequence, sb3-contrib makes one LSTM call instead of one per step.
        # It only tests them for zero, which on a GPU would make it wait.
        stock = is_stock(self.policy, "_process_sequence", "get_distribution", "predict_values", "evaluate_actions")
        return th.zeros(batch.inputs.size, device="cpu" if stock else batch.rollout.device)

    def arguments(self, batch: Batch) -> dict[str, Any]:
        from sb3_contrib.common.recurrent.type_aliases import RNNStates

        states = RNNStates(self._actor_states(batch), batch.rollout.first_states("vf", batch))
        return super().arguments(batch) | {"lstm_states": states, "episode_starts": self._starts(batch)}

    def distribution(self, batch: Batch) -> Distribution:
        inputs = self._inputs(batch), self._actor_states(batch), self._starts(batch)
        distribution, (hidden, cell) = self.policy.get_distribution(*inputs, **super().arguments(batch))
        if (following := batch.rollout.following(batch)) is not None:
            self._carried[following] = hidden[:, 0].detach(), cell[:, 0].detach()
        return distribution

    def values(self, batch: Batch) -> th.Tensor:
        return self.policy.predict_values(
            self._inputs(batch), batch.rollout.first_states("vf", batch), self._starts(batch)
        )

    def check_distribution(self, rollout: Rollout) -> None:
        """RecurrentPPO's ``predict`` goes through ``get_distribution``, so a recurrent policy keeps that true."""


def calls_for(policy: Any, rollout: Rollout) -> PolicyCalls:
    return RecurrentCalls(policy) if isinstance(rollout, Sequences) else PolicyCalls(policy)
