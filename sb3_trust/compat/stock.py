"""Telling SB3's own code from a user's. Shortcuts are taken only around the former."""

import operator
from typing import Any

import torch as th
from torch import nn

_PACKAGES = ("stable_baselines3.", "sb3_contrib.", "sb3_trust.hybrid.distribution", "sb3_trust.policies")
_POLICY_METHODS = (
    *("forward", "predict", "_predict", "predict_values", "get_distribution", "evaluate_actions"),
    *("extract_features", "_get_action_dist_from_latent", "obs_to_tensor", "unscale_action"),
)
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")
_PARAMETER_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_UNKNOWN = {0: "a table that this version of torch keeps elsewhere, and that may hold anything"}


def is_stock(owner: object, *methods: str) -> bool:
    """Whether all these methods are SB3's, sb3-contrib's or ours, neither overridden nor patched."""
    return all(_module_of(owner, method).startswith(_PACKAGES) for method in methods)


def _module_of(owner: Any, method: str) -> str:
    # __globals__ rather than __module__, which functools.wraps copies onto a wrapper.
    module = getattr(getattr(owner, method, None), "__globals__", {}).get("__name__", "")
    # A hybrid policy's methods only wrap those of the class that it adapts, which may be a user's.
    return _module_of(owner.adapted_class, method) if module == "sb3_trust.hybrid.policy" else module


def _hook_tables(policy: nn.Module) -> list[dict[int, Any]]:
    owners = [(nn.modules.module, _GLOBAL_HOOKS), *((module, _MODULE_HOOKS) for module in policy.modules())]
    return [getattr(owner, name, _UNKNOWN) for owner, names in owners for name in names]


def runs_stock_code(policy: Any) -> bool:
    """Whether a policy has no memory, and nothing of the user's would notice how it is called, its layers apart."""
    return (
        not hasattr(policy, "lstm_actor")
        and is_stock(policy, *_POLICY_METHODS)
        and is_stock(policy.action_dist, "proba_distribution", "get_actions", "sample", "mode", "log_prob")
        and is_stock(policy.mlp_extractor, "forward", "forward_actor", "forward_critic")
        and not any(_hook_tables(policy))
        and not any(getattr(p, name, _UNKNOWN) for p in policy.parameters() for name in _PARAMETER_HOOKS)
        and all(
            "forward" not in vars(module) and vars(module).keys() >= {"_modules", "_parameters"}
            for module in policy.modules()
        )
    )


class Structure:
    """Notices changes to a policy that ``runs_stock_code``, quickly enough to be asked at every step."""

    def __init__(self, policy: Any) -> None:
        self._policy, self._hooks = policy, _hook_tables(policy)
        self._attributes = [vars(module) for module in policy.modules()]
        self._tables = [own[name] for own in self._attributes for name in ("_modules", "_parameters") if own[name]]
        self._parameters = list(policy.parameters())
        self._members, self._stamp = self._read_members(), self._read_stamp()

    def _read_members(self) -> list[Any]:
        return [self._policy.action_dist, *[member for table in self._tables for member in table.values()]]

    def _read_stamp(self) -> list[int]:
        return [*map(th.Tensor.data_ptr, self._parameters), *map(len, self._attributes), *map(len, self._tables)]

    def in_eval_mode(self) -> bool:
        return not any(map(operator.itemgetter("training"), self._attributes))

    def describes(self, policy: Any) -> bool:
        """False once a hook, method, layer or parameter has been added or replaced. Edits in place need no notice."""
        return (
            policy is self._policy
            and not any(self._hooks)
            and self._read_stamp() == self._stamp
            and all(map(operator.is_, self._read_members(), self._members, strict=True))
        )


def inherits(cls: type, name: str) -> bool:
    """``issubclass`` by name, for classes of sb3-contrib, which the core does not import."""
    return any(base.__name__ == name for base in cls.__mro__)
