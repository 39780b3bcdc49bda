"""Finds the layers of a policy that have units, and measures those units on the rollouts."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_trust.policy.coordinates import Coordinates, Reader, Writer
from sb3_trust.policy.families import Gaussian
from sb3_trust.policy.outgrown import Outgrown
from sb3_trust.policy.region import TrustRegion
from sb3_trust.stock import is_stock
from sb3_trust.tuning import tuning

ONE_HOT_VARIANCE = 0.01
"""The least variance of a one-hot feature. All states are rare, and must be magnified to be told apart."""

Layer = tuple[th.Tensor, th.Tensor]


class Standardization:
    """Adds this rollout to ``statistics``, which the model keeps, and builds the update's coordinates from them."""

    def __init__(self, region: TrustRegion, statistics: dict[str, Any]) -> None:
        self._region, self.statistics = region, dict(statistics)
        policy = region.samples.policy
        self._tuning = tuning(policy.action_space)
        self._returns = self._track("returns", [region.samples.returns[:, None].double().cpu().numpy()])
        unit = self._tensor(_usable(np.sqrt(self._returns.var), self._returns.mean))
        self.value_unit = float(unit)
        self._value_heads = [Writer(*layer, unit) for layer in _linear(getattr(policy, "value_net", None))]
        self._readers: list[Reader] = []
        self.outgrown: Outgrown | None = None
        if layers := _input_layers(policy):
            mean, scale = self._feature_units()
            self._readers = [Reader(*layer, mean, scale) for layer in layers]
            self.outgrown = Outgrown(self._readers, statistics.get("quietest"))
            self.statistics["quietest"] = self.outgrown.quietest
        self.coordinates = Coordinates([*self._readers, *self._value_heads, *self._action_heads()])

    def _tensor(self, values: np.ndarray) -> th.Tensor:
        return th.tensor(values, dtype=th.float32, device=self._region.samples.device)

    def _track(self, name: str, chunks: Iterable[np.ndarray]) -> RunningMeanStd:
        """Add the rows of ``chunks``, from all ranks, to a running mean and variance."""
        own = RunningMeanStd(epsilon=0)
        for chunk in chunks:
            own.update(chunk)
        running = self.statistics[name] = self.statistics.get(name, RunningMeanStd(epsilon=0)).copy()
        for mean, variance in self._region.world.stack(th.from_numpy(np.stack([own.mean, own.var]))).numpy():
            running.update_from_moments(mean, variance, own.count)
        return running

    def _features(self) -> Iterator[np.ndarray]:
        samples, policy = self._region.samples, self._region.samples.policy
        for batch in self._region.chunks:
            inputs = preprocess_obs(samples.tensors(batch), policy.observation_space, policy.normalize_images)
            yield batch.unpadded(policy.pi_features_extractor(inputs)).double().cpu().numpy()

    def _feature_units(self) -> tuple[th.Tensor, th.Tensor]:
        """The mean and scale of each feature."""
        features = self._track("features", self._features())
        if isinstance(self._region.samples.policy.observation_space, spaces.Discrete | spaces.MultiDiscrete):
            floor: Any = ONE_HOT_VARIANCE
        else:
            floor = _tail_variance(self._track("squares", (np.square(x - features.mean) for x in self._features())))
        scale = _usable(np.sqrt(np.maximum(features.var, floor)), features.mean)
        return self._tensor(features.mean), self._tensor(scale)

    def _action_heads(self) -> list[Writer]:
        """A Gaussian's mean is measured in units of two standard deviations."""
        region = self._region
        if not isinstance(region.family, Gaussian):
            return []
        unit = 2 * region.world.mean(region.old.chunk(2, dim=1)[1].mean(0)).exp().float()
        layers = _linear(getattr(region.samples.policy, "action_net", None))
        return [Writer(weight, bias, unit) for weight, bias in layers if bias.shape == unit.shape]

    def restart_critic(self) -> None:
        """Read the critic's random initial weights as standard coordinates."""
        readers = self._roomy_readers(self._tuning.critic_headroom)
        self._restart([*readers, *self._value_heads], self._region.network.critic_parameters)
        for head in self._value_heads:
            head.bias.data += self._tensor(self._returns.mean)

    def restart_actor(self) -> None:
        """The same for the actor. This moves the policy, a little: its head starts near zero."""
        self._restart([*self._roomy_readers(self._tuning.actor_headroom)], self._region.network.actor_parameters)

    def _roomy_readers(self, headroom: float) -> Iterator[Reader]:
        """A policy that learns reaches states far from its first, where units scaled to those would saturate.

        A feature that already spans a fair part of its bounds cannot go much further, and gets no such room.
        """
        bounds: Any = spaces.flatten_space(self._region.samples.policy.observation_space)
        filled = self._tensor(bounds.high / 7 - bounds.low / 7)  # The scale at which the bounds are ±3.5 units.
        for reader in self._readers:
            seen, scale = reader.scale, headroom * reader.scale
            if filled.shape == seen.shape:
                scale = th.where(filled < 10 * seen, filled.clamp(seen / 2, 2 * seen), scale)
            yield reader._replace(scale=scale)

    @staticmethod
    def _restart(changes: list[Reader | Writer], parameters: list[th.Tensor]) -> None:
        values = {parameter: parameter.data for parameter in parameters}
        Coordinates(changes).within(values).to_raw(values)


def _tail_variance(squares: RunningMeanStd) -> np.ndarray:
    """m₄ / 3m₂, which for a Gaussian is the variance.

    A feature that is rarely active has a tiny variance, and dividing by that would make each event an outlier.
    """
    return (squares.var + squares.mean**2) / (3 * squares.mean + 1e-300)


def _usable(scale: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """What has not varied beyond rounding has no scale yet, and keeps its own size if that is over 1."""
    return np.where(scale > 1e-6 * np.abs(mean) + 1e-15, scale, np.maximum(np.abs(mean), 1))


def _input_layers(policy: Any) -> list[Layer]:
    """The weights and biases that read the features, if these are a fixed function of the observation."""
    if type(getattr(policy, "mlp_extractor", None)) is not MlpExtractor or not is_stock(policy, "extract_features"):
        return []
    extractors = [getattr(policy, f"{tower}_features_extractor", None) for tower in ("pi", "vf")]
    if any(extractor is None or extractor.state_dict() for extractor in extractors):
        return []
    if hasattr(policy, "lstm_actor"):
        lstms = [lstm for lstm in (policy.lstm_actor, policy.lstm_critic) if type(lstm) is nn.LSTM and lstm.bias]
        layers: list[Any] = [(lstm.weight_ih_l0, lstm.bias_ih_l0) for lstm in lstms] + _linear(policy.critic)
    else:
        actor, critic = policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net
        layers = _linear([*actor, policy.action_net][0]) + _linear([*critic, policy.value_net][0])
    return [layer for layer in dict.fromkeys(layers) if layer[0].shape[1] == policy.features_dim]


def _linear(module: nn.Module | None) -> list[Layer]:
    """The weight and bias of a plain, trainable, single-precision linear layer; nothing for any other module."""
    if type(module) is not nn.Linear or module.bias is None:
        return []
    layer = module.weight, module.bias
    return [layer] if all(tensor.requires_grad and tensor.dtype == th.float32 for tensor in layer) else []
