"""Telling random initial weights from trained ones.

The weights themselves are the record, so it survives saving, loading and copying: SB3 draws orthogonal matrices and
torch uniform ones, and any training breaks both forms.
"""

import math
from typing import Any

import torch as th
from torch import nn

from sb3_trust.compat.building import is_stock_built

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def weight_and_bias(layer: Any) -> tuple[th.Tensor, th.Tensor | None]:
    """Those that read the layer's input."""
    if isinstance(layer, nn.RNNBase):
        return layer.get_parameter("weight_ih_l0"), getattr(layer, "bias_ih_l0", None)
    return layer.weight, layer.bias


def is_untrained(policy: Any, layer: nn.Module) -> bool:
    """For a linear, convolutional or recurrent layer of ``policy``."""
    weight, bias = weight_and_bias(layer)
    matrix = weight.detach().flatten(1)
    redrawn = isinstance(layer, nn.Linear | nn.Conv2d) and layer is not getattr(policy, "critic", None)
    if redrawn and getattr(policy, "ortho_init", False):
        return (bias is None or not bias.any()) and is_orthogonal(matrix)
    scaled = matrix.double() * math.sqrt(getattr(layer, "hidden_size", matrix.shape[1]))
    slack = 4 / math.sqrt(matrix.numel())
    return 1 - slack**2 <= float(scaled.abs().max()) <= 1 + 1e-6 and abs(3 * float(scaled.square().mean()) - 1) <= slack


def is_orthogonal(matrix: th.Tensor) -> bool:
    """With one of the gains that SB3 uses."""
    rows = (matrix if len(matrix) <= matrix.shape[1] else matrix.T)[:64].double()
    gram, identity = rows @ rows.T, th.eye(len(rows)).to(rows)
    return any(th.allclose(gram / gain**2, identity, rtol=0, atol=1e-5) for gain in (2**0.5, 1, 0.01))


def pass_extractor_to_critic(policy: Any) -> None:
    """Start the critic's untrained extractor as a copy of the actor's, which may have been given weights."""
    if not is_stock_built(policy) or policy.share_features_extractor:
        return
    actor, critic = policy.pi_features_extractor, policy.vf_features_extractor
    own, twins = (dict(extractor.named_parameters()) for extractor in (actor, critic))
    if own.keys() != twins.keys() or any(nn.parameter.is_lazy(p) or p.shape != twins[n].shape for n, p in own.items()):
        return
    if all(is_untrained(policy, layer) for layer in critic.modules() if isinstance(layer, (nn.Linear, *CONVOLUTIONS))):
        for source, target in zip(actor.state_dict().values(), critic.state_dict().values(), strict=True):
            if isinstance(source, th.Tensor) and not source.is_sparse and not th.equal(source, target):
                target.copy_(source)
        for name, parameter in own.items():
            twins[name].requires_grad_(parameter.requires_grad)


def has_only_its_actor_trained(policy: Any) -> bool:
    """As after cloning another policy's behaviour. A pretrained extractor under an untrained head does not count."""

    def is_trained(module: Any) -> bool:
        layers = module.modules() if isinstance(module, nn.Module) else ()
        return any(type(layer) in (nn.Linear, nn.Conv2d) and not is_untrained(policy, layer) for layer in layers)

    hidden, head = (
        getattr(getattr(policy, "mlp_extractor", None), "policy_net", None),
        getattr(policy, "value_net", None),
    )
    if hidden is not None and not list(hidden.parameters()):  # As after SB3's CNN.
        trained = all(is_trained(getattr(policy, name, None)) for name in ("pi_features_extractor", "action_net"))
    else:
        trained = is_trained(hidden)
    return trained and type(head) is nn.Linear and is_untrained(policy, head)
