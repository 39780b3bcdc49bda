"""Copying a policy that is in use."""

import copy
from collections.abc import Iterator
from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution


def inference_copy(policy: Any) -> Any:
    """Frozen, on the CPU, and without the optimizer or the graph that the policy's last call may have left."""
    frozen = copy.deepcopy(policy, {id(x): None for x in (policy.optimizer, *_left_over(policy.action_dist))})
    frozen.set_training_mode(False)
    frozen.zero_grad()
    return frozen.requires_grad_(False).cpu()


def _left_over(distribution: Distribution) -> Iterator[Any]:
    for value in vars(distribution).values():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(value, Distribution):
            yield from _left_over(value)
        elif isinstance(first, th.distributions.Distribution) or (isinstance(first, th.Tensor) and not first.is_leaf):
            yield value
