"""Layers such as batch normalisation, whose buffers learn in training mode. All else runs in eval mode."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch as th

from sb3_trust.policy.parameters import state_tensors
from sb3_trust.policy.region import TrustRegion


def refresh(region: TrustRegion, max_kl: float) -> None:
    """Let buffers and untrained parameters follow this rollout, as far as moves the policy by at most ``max_kl``."""
    samples = region.samples
    statistics = [tensor for tensor in state_tensors(samples.policy) if not tensor.requires_grad]
    if not statistics:
        return
    with region.confined(statistics, max_kl):
        with _training(samples.policy):
            for batch in region.chunks:
                if len(batch.rows) > 1:
                    samples.distribution(batch)
                    samples.values(batch)
        for tensor in statistics:
            if tensor.is_floating_point():
                # In double precision, the mean of equal values is exact: what is frozen stays so.
                tensor.copy_(region.world.mean(tensor.double()))
            else:
                region.world.broadcast([tensor])


@contextlib.contextmanager
def _training(policy: Any) -> Iterator[None]:
    """Training mode, of which nothing lasts but new values in the buffers and parameters that were there."""
    modules = [(module, dict(vars(module)), dict(module._buffers.items())) for module in policy.modules()]
    plain = [(x, x.clone()) for _, attributes, _ in modules for x in attributes.values() if th.is_tensor(x)]
    try:
        policy.set_training_mode(True)
        yield
    finally:
        policy.set_training_mode(False)
        for module, attributes, buffers in modules:
            for name, buffer in buffers.items():
                if (new := module._buffers[name]) is not buffer:  # Replaced, instead of written into.
                    if buffer is not None and new is not None and new.shape == buffer.shape:
                        buffer.copy_(new)
                    module._buffers[name] = buffer
            vars(module).clear()
            vars(module).update(attributes)
        for tensor, value in plain:
            tensor.data = value
