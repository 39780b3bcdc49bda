"""What moves the weights before an update's own step: a change of scale, and layers' running statistics.

Together they may use a quarter of the radius, and they count in the update's KL.
"""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch.nn.functional import pad

from sb3_trust.compat.switches import training_mode
from sb3_trust.networks.families import Gaussian
from sb3_trust.networks.network import Findings
from sb3_trust.networks.parameters import Checkpoint, state_tensors
from sb3_trust.scaling.coordinates import Coordinates
from sb3_trust.scaling.standardize import InputScaling, head_scales, scale_values, survey
from sb3_trust.step.objectives import Point
from sb3_trust.step.region import TrustRegion

SHARE = 0.25
_EVIDENCE_COLUMNS = 16


class Scales(NamedTuple):
    coordinates: Coordinates = Coordinates()
    value_unit: float | None = None


def standardize(
    region: TrustRegion, statistics: dict[str, Any], largest_value: float, findings: Findings
) -> tuple[Scales, dict[str, Any]]:
    """Add the rollout to the statistics, and bring the weights into line. Returns the scales and new statistics."""
    network, policy, world = region.network, region.network.policy, region.world
    batches = survey(region.rollout, network.chunk)
    points = [Point(region.old, batch, region.old.outputs(batch)) for batch in batches]
    gradients = np.concatenate([_sample_gradients(region, point) for point in points])
    inputs = InputScaling(network, batches, gradients, statistics.get("inputs", []), findings, world)

    learns = any(group["lr"] for group in policy.optimizer.param_groups)
    critic, actor, max_kl = network.critic_parameters * learns, network.actor_parameters, SHARE * region.radius
    free = network.critic_is_apart
    with region.confined([] if free else critic, max_kl):
        head_is_critics = any(p in set(critic) for p in getattr(policy, "value_net", policy).parameters())
        unit, returns = scale_values(
            policy, region.rollout, statistics.get("returns", {}), largest_value, head_is_critics, world
        )
        if "returns" not in statistics:
            inputs.start(critic)
    if not statistics.get("started") and region.radius:
        with region.confined(actor, max_kl):
            inputs.start(actor)
    inputs.begin_shrinking()
    for parameters in (critic, actor if region.radius else []):
        while step := inputs.shrinking(parameters):
            if free and parameters is critic:
                Checkpoint(step).move(step, 1)
            elif region.limit(Checkpoint(step), step, max(max_kl, region.position.kl)).fraction < 1:
                break

    heads = head_scales(getattr(policy, "value_net", None), th.tensor([unit], device=region.rollout.device))
    if isinstance(network.family, Gaussian):  # Its mean is measured in units of two standard deviations.
        log_std = world.mean(th.cat([point.outputs.chunk(2, dim=1)[1] for point in points]).mean(0))
        heads += head_scales(getattr(policy, "action_net", None), 2 * log_std.exp().float())
    scales = Scales(Coordinates([*inputs.scales, *heads]), unit)
    return scales, statistics | {"inputs": inputs.state(), "returns": returns}


def _sample_gradients(region: TrustRegion, point: Point) -> np.ndarray:
    """Each sample's gradient of the surrogate in the policy's outputs, added up into a few columns."""
    gradients: Any = region.objective.terms["surrogate"][1].gradient(point, 1, {})
    if gradients.shape[1] > _EVIDENCE_COLUMNS:
        gradients = pad(gradients, (0, -gradients.shape[1] % _EVIDENCE_COLUMNS))
        gradients = gradients.view(len(gradients), -1, _EVIDENCE_COLUMNS).sum(1)
    return gradients.double().cpu().numpy()


def refresh_running_statistics(region: TrustRegion) -> None:
    """Let layers such as batch normalisation, whose buffers learn in training mode, follow this rollout."""
    calls, world = region.network.calls, region.world
    statistics = [tensor for tensor in state_tensors(calls.policy) if not tensor.requires_grad]
    if not statistics:
        return
    with region.confined(statistics, SHARE * region.radius):
        with training_mode(calls.policy):
            for batch in (batch for batch in region.chunks if len(batch.rows) > 1):
                calls.distribution(batch)
                calls.values(batch)
        for tensor in statistics:
            if tensor.is_floating_point():
                # In double precision, the mean of equal values is exact: what is frozen stays so.
                tensor.copy_(world.mean(tensor.double()))
            else:
                world.broadcast([tensor])
