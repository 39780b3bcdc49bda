"""Telling SB3's own code from a user's. Shortcuts are taken only around the former."""

from typing import Any

from torch import nn

_PACKAGES = ("stable_baselines3.", "sb3_contrib.")
_POLICY_METHODS = (
    *("forward", "predict", "_predict", "predict_values", "get_distribution", "evaluate_actions"),
    *("extract_features", "_get_action_dist_from_latent", "obs_to_tensor", "unscale_action"),
)


def is_stock(owner: object, *methods: str) -> bool:
    """Whether all these methods are SB3's or sb3-contrib's, neither overridden nor patched."""
    # __globals__ rather than __module__, which functools.wraps copies onto a wrapper.
    return all(
        getattr(getattr(owner, method, None), "__globals__", {}).get("__name__", "").startswith(_PACKAGES)
        for method in methods
    )


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The live tables of a module's own hooks."""
    return [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]


GLOBAL_HOOK_TABLES = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


def runs_stock_code(policy: Any) -> bool:
    """Whether a policy has no memory, and nothing of the user's would notice how it is called, its layers apart."""
    return (
        not hasattr(policy, "lstm_actor")
        and is_stock(policy, *_POLICY_METHODS)
        and is_stock(policy.action_dist, "proba_distribution", "get_actions", "sample", "mode", "log_prob")
        and is_stock(policy.mlp_extractor, "forward", "forward_actor", "forward_critic")
        and not any(GLOBAL_HOOK_TABLES)
        and not any(any(hook_tables(module)) or "forward" in vars(module) for module in policy.modules())
    )


def inherits(cls: type, name: str) -> bool:
    """``issubclass`` by name, for classes of sb3-contrib, which the core does not import."""
    return any(base.__name__ == name for base in cls.__mro__)
