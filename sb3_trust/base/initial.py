"""Our choices for a new policy. They apply only to policies that SB3's own code builds, and yield to the user's."""

import functools
import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from sb3_trust.stock import is_stock

MAX_EXPLORATION = 0.6
"""The largest initial standard deviation, as a share of half the action range."""
WIDEST_RANGE = 1e4
"""Bounds further apart than this stand for "unbounded", and say nothing about the scale of useful actions."""
SMALLEST_IMAGE = 36 * 36
"""The fewest entries that SB3's own CNN can read."""


def is_stock_built(policy: Any) -> bool:
    return is_stock(policy, "__init__", "_build", "_build_mlp_extractor")


def _has_stock_extractor(policy_kwargs: dict[str, Any]) -> bool:
    return policy_kwargs.get("features_extractor_class") in (None, FlattenExtractor, CombinedExtractor)


def has_images(space: spaces.Space, policy_kwargs: dict[str, Any]) -> bool:
    """Whether there is a Box of three dimensions, other than a small board that the policy just flattens."""
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    smallest = SMALLEST_IMAGE if _has_stock_extractor(policy_kwargs) else 0
    return any(is_image_space(part, normalized_image=True) and spaces.flatdim(part) >= smallest for part in parts)


def with_own_critic(policy_class: Any, policy_kwargs: dict[str, Any], space: spaces.Space) -> dict[str, Any]:
    """Give the critic an extractor of its own, if there may be weights in it to learn."""
    if not is_stock_built(policy_class) or not is_stock(policy_class, "forward", "evaluate_actions", "predict_values"):
        return policy_kwargs
    weightless = _has_stock_extractor(policy_kwargs) and not has_images(space, policy_kwargs)
    if weightless or policy_kwargs.get("shared_lstm"):
        return policy_kwargs
    return {"share_features_extractor": False} | policy_kwargs


def remember_own_critic(policy: Any) -> None:
    """``policy.save`` forgets an unshared extractor, and ``policy.load`` then writes the critic's over the actor's."""
    if is_stock_built(policy) and not policy.share_features_extractor:
        parameters = policy._get_constructor_parameters() | {"share_features_extractor": False}
        policy._get_constructor_parameters = functools.partial(dict, parameters)


def fit_exploration(policy: Any) -> None:
    """Start a Gaussian policy in the middle of the action range, with noise in proportion to the range."""
    space = policy.action_space
    low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
    bounded = (high > low) & (high - low <= WIDEST_RANGE)
    centre = np.where(bounded, (low + high) / 2, np.clip(0, low, high))
    radius = np.where(bounded, (high - low) / 2, 1.0)
    if policy.squash_output:
        centre, radius = np.zeros_like(centre), np.ones_like(radius)
    # 1/√d keeps the length of the noise vector the same whatever the number of joints.
    log_std = np.log(min(MAX_EXPLORATION, len(radius) ** -0.5) * radius)
    if policy.use_sde:
        # gSDE's noise is a sum over the last hidden layer, whose units start with a mean square of about a half.
        log_std -= 0.5 * math.log(len(policy.log_std) / 2)
        log_std = log_std if policy.log_std.shape[1] > 1 else log_std.mean(keepdims=True)
    policy.log_std.data.copy_(th.as_tensor(log_std))
    policy.action_net.weight.data.mul_(th.as_tensor(radius[:, None]).to(policy.log_std))
    policy.action_net.bias.data.copy_(th.as_tensor(centre))


def quicken_optimizer(policy: Any) -> None:
    """An update takes few minibatch steps, and with Adam's usual β₁ many of them would follow the last rollout."""
    for group in policy.optimizer.param_groups:
        group["betas"] = (0.7, 0.999)


def fuse_optimizer(optimizer: th.optim.Optimizer) -> None:
    """Adam's fused kernel takes the same step in a third of the time."""
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or optimizer.state:
        return
    for group in optimizer.param_groups:
        supported = all(p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in group["params"])
        if supported and group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
            group["fused"] = True
