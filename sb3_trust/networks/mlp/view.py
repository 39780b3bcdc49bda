"""Recognises the policies that the fast path computes exactly. Anything else is left to the general path."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn

from sb3_trust.compat.stock import Structure, runs_stock_code
from sb3_trust.compat.switches import same_noise, unvalidated
from sb3_trust.networks.mlp.features import encoder, extracting
from sb3_trust.networks.mlp.heads import head_of
from sb3_trust.networks.mlp.tower import Tower, activation_of
from sb3_trust.rollout.data import map_observations


class Mlp:
    """A recognised policy: features, two towers and a head.

    It is ``flat`` if its features are just the flattened observation. Any other extractor is called as it is, which
    serves for acting but not for an update.
    """

    def __init__(self, policy: Any, actor: Tower, critic: Tower, head: Any) -> None:
        self.policy, self.actor, self.critic, self.head = policy, actor, critic, head
        extractors = policy.pi_features_extractor, policy.vf_features_extractor
        self.flat = all(map(_only_flattens, (policy.features_extractor, *extractors)))
        self.shared = self.flat or extractors[0] is extractors[1]
        """Whether the critic reads the actor's features."""
        if self.flat:
            keys = list(getattr(policy.pi_features_extractor, "extractors", ()))
            self.features = self.critic_features = encoder(policy.observation_space, policy.normalize_images, keys)
        else:
            self.features, self.critic_features = (extracting(policy, extractor) for extractor in extractors)
        self.structure = Structure(policy)

    def agrees(self, observations: Any) -> bool:
        """Whether the policy's own ``forward`` gives what we compute, on a batch of observations."""
        policy, device = self.policy, th.device("cpu")
        with th.no_grad(), unvalidated():
            with same_noise(0, device):
                tensors = map_observations(lambda array: th.from_numpy(np.array(array)), observations)
                actions, values, log_probs = policy(tensors, deterministic=True)
            with same_noise(0, device):
                trace = self.actor.forward(th.from_numpy(np.array(self.features(observations))))
                own_values = self.critic.forward(th.from_numpy(np.array(self.critic_features(observations))))[-1]
            own_log_probs = self.head.log_prob(self.head.outputs(trace, None), actions.reshape(len(actions), -1))
        size = float(policy.value_net.weight.detach().abs().sum())
        return th.allclose(values, own_values, 1e-4, 1e-4 * size, equal_nan=True) and th.allclose(
            log_probs, own_log_probs, 1e-4, 1e-4, equal_nan=True
        )


def recognize(policy: Any) -> Mlp | None:
    if not runs_stock_code(policy):
        return None
    parameters = list(policy.parameters())
    if not all(type(p) is nn.Parameter and p.is_cpu and p.dtype == th.float32 for p in parameters):
        return None
    if type(policy.mlp_extractor) is not MlpExtractor:
        return None
    actor = _tower(policy.mlp_extractor.policy_net, policy.action_net)
    critic = _tower(policy.mlp_extractor.value_net, policy.value_net)
    head = head_of(policy)
    if actor is None or critic is None or head is None:
        return None
    used = [*actor.parameters, *critic.parameters, *head.parameters]
    tied = len(set(used)) < len(used)
    return None if tied else Mlp(policy, actor, critic, head)


def _only_flattens(extractor: Any) -> bool:
    if type(extractor) is CombinedExtractor:
        return all(type(part) is nn.Flatten for part in extractor.extractors.values())
    return type(extractor) is FlattenExtractor and type(extractor.flatten) is nn.Flatten


def _tower(hidden: Any, last: nn.Module) -> Tower | None:
    if type(hidden) is not nn.Sequential or len(hidden) % 2:
        return None
    modules: list[Any] = [*hidden, last]
    layers, activations = modules[::2], [found for module in modules[1::2] if (found := activation_of(module))]
    plain = all(type(layer) is nn.Linear and layer.bias is not None for layer in layers)
    return Tower(layers, activations) if plain and len(activations) == len(layers) - 1 else None
