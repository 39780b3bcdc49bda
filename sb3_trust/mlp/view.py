"""Recognises the policies that the fast path computes exactly. Anything else is left to the general path."""

import operator
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn

from sb3_trust.mlp.features import encoder, extracting
from sb3_trust.mlp.heads import head_of
from sb3_trust.mlp.tower import Tower, activation_of
from sb3_trust.stock import GLOBAL_HOOK_TABLES, hook_tables, runs_stock_code


class Mlp:
    """A recognised policy: features, two towers and a head.

    It is ``flat`` if its features are just the flattened observation. Any other extractor is called as it is, which
    serves for acting but not for an update.
    """

    def __init__(self, policy: Any, actor: Tower, critic: Tower, head: Any) -> None:
        self.policy, self.actor, self.critic, self.head = policy, actor, critic, head
        extractors = policy.pi_features_extractor, policy.vf_features_extractor
        self.flat = all(map(_only_flattens, (policy.features_extractor, *extractors)))
        if self.flat:
            keys = list(getattr(policy.pi_features_extractor, "extractors", ()))
            self.features = self.critic_features = encoder(policy.observation_space, policy.normalize_images, keys)
        else:
            self.features, self.critic_features = (extracting(policy, extractor) for extractor in extractors)
        modules = list(policy.modules())
        self._hooks = [table for module in modules for table in hook_tables(module)] + GLOBAL_HOOK_TABLES
        self._tables = [table for module in modules for table in (module._modules, module._parameters) if table]
        self._attributes = [vars(module) for module in modules]
        self._parameters = list(policy.parameters())
        self._members, self._stamp = self._read_members(), self._read_stamp()

    def _read_members(self) -> list[Any]:
        return [self.policy.action_dist, *[member for table in self._tables for member in table.values()]]

    def _read_stamp(self) -> list[int]:
        return [*map(th.Tensor.data_ptr, self._parameters), *map(len, self._attributes), *map(len, self._tables)]

    def in_eval_mode(self) -> bool:
        return not any(map(operator.itemgetter("training"), self._attributes))

    def is_current(self) -> bool:
        """False once a hook, method, layer or parameter has been added or replaced. Edits in place need no notice."""
        return (
            not any(self._hooks)
            and self._read_stamp() == self._stamp
            and all(map(operator.is_, self._read_members(), self._members))
        )


def recognize(policy: Any) -> Mlp | None:
    if not runs_stock_code(policy):
        return None
    parameters = list(policy.parameters())
    if not all(type(p) is nn.Parameter and p.is_cpu and p.dtype == th.float32 and not _hooked(p) for p in parameters):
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


def _hooked(parameter: th.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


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
