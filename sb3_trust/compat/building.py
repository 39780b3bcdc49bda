"""Building SB3's policies and buffers, and adjusting a new policy where SB3's own code made the choice."""

import functools
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common import torch_layers
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from sb3_trust.compat.buffers import buffer_class, stock_buffer
from sb3_trust.compat.critic_widths import TakeEitherWidth
from sb3_trust.compat.kinds import kind_of
from sb3_trust.compat.stock import is_stock
from sb3_trust.compat.switches import setting
from sb3_trust.hybrid.layout import ActionLayout, is_hybrid
from sb3_trust.hybrid.policy import hybrid_class

SMALLEST_IMAGE = 36 * 36
"""The fewest entries that SB3's own CNN can read."""


def _has_stock_extractor(policy_kwargs: dict[str, Any]) -> bool:
    return policy_kwargs.get("features_extractor_class") in (None, FlattenExtractor, CombinedExtractor)


def has_images(space: spaces.Space, policy_kwargs: dict[str, Any]) -> bool:
    """Whether there is a Box of three dimensions, other than a small board that the policy just flattens."""
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    smallest = SMALLEST_IMAGE if _has_stock_extractor(policy_kwargs) else 0
    return any(is_image_space(part, normalized_image=True) and spaces.flatdim(part) >= smallest for part in parts)


def is_stock_built(policy: Any) -> bool:
    """Whether the constructor is SB3's, so that it takes SB3's arguments and they mean what they mean there."""
    return is_stock(policy, "__init__", "_build", "_build_mlp_extractor")


def suits_own_critic(policy_class: Any, policy_kwargs: dict[str, Any], space: spaces.Space) -> bool:
    """Whether the extractor may have weights, and the policy would work with a second one for the critic.

    On images, a second CNN takes a third of the time and gains nothing, unless an LSTM has to read it.
    """
    images = has_images(space, policy_kwargs)
    wanted = kind_of(policy_class).recurrent if images else not _has_stock_extractor(policy_kwargs)
    stock = is_stock_built(policy_class) and is_stock(policy_class, "forward", "evaluate_actions", "predict_values")
    return stock and wanted and not policy_kwargs.get("shared_lstm")


def suits_wide_critic(policy_class: Any, policy_kwargs: dict[str, Any], space: spaces.Space) -> bool:
    """Whether the policy would otherwise get SB3's two layers of 64."""
    return (
        is_stock_built(policy_class) and policy_kwargs.get("net_arch") is None and not has_images(space, policy_kwargs)
    )


def build_policy(model: Any) -> Any:
    """On the CPU."""
    masked = kind_of(model.policy_class).masked
    if masked and not ActionLayout(model.action_space).sizes:
        raise ValueError("A Maskable policy needs Discrete, MultiDiscrete or MultiBinary actions, not a Box.")
    kwargs = model.policy_kwargs if masked else {"use_sde": model.use_sde, **model.policy_kwargs}
    cls = hybrid_class(model.policy_class) if is_hybrid(model.action_space) else model.policy_class
    # SB3 gives the size of a MultiDiscrete observation as a NumPy integer, which torch's LSTM refuses.
    with setting(torch_layers, "get_flattened_obs_dim", lambda space: int(get_flattened_obs_dim(space))):
        policy = cls(model.observation_space, model.action_space, model.lr_schedule, **kwargs)
    if not is_stock_built(policy):
        return policy
    policy.register_load_state_dict_pre_hook(TakeEitherWidth(model.policy_kwargs))
    if not policy.share_features_extractor:
        # policy.save forgets an unshared extractor, and policy.load then writes the critic's over the actor's.
        parameters = policy._get_constructor_parameters() | {"share_features_extractor": False}
        policy._get_constructor_parameters = functools.partial(dict, parameters)
    else:
        # A shared extractor is loaded under each of its names. Given weights for two, the actor's must come last.
        policy._modules["pi_features_extractor"] = policy._modules.pop("pi_features_extractor")
    return policy


def build_buffer(model: Any) -> Any:
    cls, kwargs = buffer_class(model.policy, model.rollout_buffer_class), dict(model.rollout_buffer_kwargs)
    model.rollout_buffer_class = model.rollout_buffer_class or stock_buffer(model.policy)
    if kind_of(model.policy_class).recurrent:
        lstm = model.policy.lstm_actor
        kwargs["hidden_state_shape"] = (model.n_steps, lstm.num_layers, model.n_envs, lstm.hidden_size)
    shared = {name: getattr(model, name) for name in ("device", "gamma", "gae_lambda", "n_envs")}
    return cls(model.n_steps, model.observation_space, model.policy.action_space, **shared, **kwargs)


def lstm_states(policy: Any, n_envs: int, saved: Any) -> Any:
    """The states that a recurrent policy goes on from, on its device: the saved ones, or zeros."""
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    zeros = th.zeros(policy.lstm_actor.num_layers, n_envs, policy.lstm_actor.hidden_size)
    return RNNStates(*(tuple(state.to(policy.device) for state in pair) for pair in saved or [[zeros] * 2] * 2))


def reset_optimizer(optimizer: th.optim.Optimizer) -> None:
    optimizer.state.clear()
    for group in optimizer.param_groups:
        group.update(optimizer.defaults)


def tune_optimizer(optimizer: th.optim.Optimizer, betas: tuple[float, float] | None) -> None:
    """Give a new Adam these betas, if any, and its fused kernel, which takes the same step in a third of the time."""
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or optimizer.state:
        return
    for group in optimizer.param_groups:
        group["betas"] = betas or group["betas"]
        supported = all(p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in group["params"])
        if supported and group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
            group["fused"] = True
