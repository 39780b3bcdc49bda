"""Our default critic is wider than SB3's. A policy with either one takes weights that were saved with the other."""

from typing import Any

import torch as th

NARROW, WIDE = 64, 128


def wide_layers() -> dict[str, list[int]]:
    """A ``net_arch`` with SB3's actor."""
    return {"pi": [NARROW, NARROW], "vf": [WIDE, WIDE]}


class TakeEitherWidth:
    """A hook before ``load_state_dict``. It resizes the critic in place, and notes that in ``policy_kwargs``."""

    def __init__(self, policy_kwargs: dict[str, Any]) -> None:
        self._policy_kwargs = policy_kwargs

    def __reduce__(self) -> Any:
        return getattr, ("", "format")  # A copy does nothing, so that a pickled policy opens with SB3 alone.

    def __call__(self, policy: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
        width = len(state.get(f"{prefix}mlp_extractor.value_net.2.bias", ()))
        own = policy.net_arch.get("vf") if isinstance(policy.net_arch, dict) else None
        if (own, width) not in [([NARROW, NARROW], WIDE), ([WIDE, WIDE], NARROW)]:
            return
        inputs = policy.mlp_extractor.value_net[0].in_features
        shapes = {"mlp_extractor.value_net.0": (width, inputs), "mlp_extractor.value_net.2": (width, width)}
        shapes["value_net"] = 1, width
        if any(getattr(state.get(f"{prefix}{name}.weight"), "shape", None) != x for name, x in shapes.items()):
            return
        for name, shape in shapes.items():
            layer = policy.get_submodule(name)
            layer.out_features, layer.in_features = shape
            for parameter, size in ((layer.weight, shape), (layer.bias, shape[:1])):
                parameter.grad, parameter.data = None, th.zeros(size).to(parameter)
                policy.optimizer.state.pop(parameter, None)
        policy.mlp_extractor.latent_dim_vf = width
        policy.net_arch = self._policy_kwargs["net_arch"] = policy.net_arch | {"vf": [width, width]}
