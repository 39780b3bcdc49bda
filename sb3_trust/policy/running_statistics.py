"""Layers such as batch normalisation, whose buffers learn in training mode. All else runs in eval mode."""

from sb3_trust.policy.region import TrustRegion


def refresh(region: TrustRegion, max_kl: float) -> None:
    """Let the buffers follow this rollout, as far as moves the policy by at most ``max_kl``."""
    samples = region.samples
    owned = [(module, *item) for module in samples.policy.modules() for item in module.named_buffers(recurse=False)]
    if not owned:
        return
    with region.confined(samples.policy.buffers(), max_kl):
        try:
            for module, _, _ in owned:
                module.training = True
            for batch in region.chunks:
                if len(batch.rows) > 1:
                    samples.distribution(batch)
                    samples.values(batch)
        finally:
            for module, name, buffer in owned:
                module.training = False
                # A layer may have replaced its buffer instead of writing into it.
                setattr(module, name, buffer.copy_(getattr(module, name)))
        for buffer in samples.policy.buffers():
            if buffer.is_floating_point():
                region.world.mean(buffer)
            else:
                region.world.broadcast([buffer])
