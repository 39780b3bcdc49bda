"""What moves the weights before an update's own step: a change of scale, and layers' running statistics.

Together they may use a quarter of the radius, and they count in the update's KL.
"""

import contextlib
from typing import Any

import numpy as np
import torch as th
from torch.nn.functional import pad

from sb3_trust.compat.switches import training_mode
from sb3_trust.networks.network import Findings
from sb3_trust.networks.parameters import Checkpoint, state_tensors
from sb3_trust.rollout.data import Rollout
from sb3_trust.scaling.coordinates import Coordinates
from sb3_trust.scaling.standardize import InputScaling, head_scales, scale_values, survey
from sb3_trust.step.critic import Critic
from sb3_trust.step.objectives import Point, Surrogate
from sb3_trust.step.region import TrustRegion

SHARE = 0.25
_EVIDENCE_COLUMNS = 16


def confined_critic(region: TrustRegion) -> contextlib.AbstractContextManager[None]:
    """A block that changes the critic is measured like any move: an actor can read its weights behind a ``detach``."""
    network = region.network
    return region.confined([] if network.critic_is_apart else network.critic_parameters, SHARE * region.radius)


def standardize(
    critic: Critic,
    region: TrustRegion,
    columns: dict[str, th.Tensor],
    statistics: dict[str, Any],
    largest_value: float,
    findings: Findings,
    rollout: Rollout | None = None,
) -> tuple[Critic, dict[str, Any]]:
    """Add the newest rollout to the statistics, and bring the weights into line with them.

    Returns the critic with its scales, which cover the actor too, and the new statistics. ``columns`` has the
    critic's values and returns. A critic with a network of its own comes with the ``rollout`` that it reads.
    """
    network, policy, world = critic.network, critic.network.policy, region.world
    is_policys, max_kl = network is region.network, SHARE * region.radius
    batches = survey(rollout or region.rollout, network.chunk)
    samples = (batch._replace(rollout=region.rollout) for batch in batches)
    points = [Point(region.old, batch, region.old.outputs(batch)) for batch in samples]
    gradients = _sample_gradients(points, region.rollout)
    inputs = InputScaling(network, batches, gradients, statistics.get("inputs", []), findings, world)

    own = network.critic_parameters if any(group["lr"] for group in policy.optimizer.param_groups) else []
    with confined_critic(region) if is_policys else contextlib.nullcontext():
        has_head = not set(own).isdisjoint(getattr(policy, "value_net", policy).parameters())
        unit, moved, returns = scale_values(
            policy, columns, statistics.get("returns", {}), largest_value, has_head, world
        )
        if "returns" not in statistics:
            inputs.start(own)
        while step := inputs.shrinking(own):
            Checkpoint(step).move(step, 1)
            moved = True
    heads = head_scales(getattr(policy, "value_net", None), th.tensor([unit], device=region.rollout.device))

    if is_policys and region.radius:
        if not statistics.get("started"):
            with region.confined(network.actor_parameters, max_kl):
                inputs.start(network.actor_parameters)
        # A reference policy is a reason to keep the weights as they are.
        while "reference kl" not in statistics and (step := inputs.shrinking(network.actor_parameters)):
            fraction = region.limit(Checkpoint(step), step, max(max_kl, region.position.kl)).fraction
            region.keep()  # The statistics record it as done, even if the update goes on to take no step.
            if fraction < 1:
                break
    log_units = network.family.log_units(th.cat([point.outputs for point in points])) if is_policys else None
    if log_units is not None:
        heads += head_scales(getattr(policy, "action_net", None), world.mean(log_units.mean(0)).exp().float())
    critic = critic._replace(coordinates=Coordinates([*inputs.scales, *heads]), unit=unit, rescaled=moved)
    return critic, statistics | {"inputs": inputs.state(), "returns": returns}


def _sample_gradients(points: list[Point], rollout: Rollout) -> np.ndarray:
    """Each sample's gradient of the surrogate in the policy's outputs, added up into a few columns."""
    advantages = rollout.columns["advantages"] - rollout.newest("advantages").mean()
    surrogate, parts = Surrogate(advantages / advantages.abs().mean().clamp(min=1e-30)), []
    for point in points:
        gradients = surrogate.gradient(point, 1, {})
        if gradients.shape[1] > _EVIDENCE_COLUMNS:
            gradients = pad(gradients, (0, -gradients.shape[1] % _EVIDENCE_COLUMNS))
            gradients = gradients.view(len(gradients), -1, _EVIDENCE_COLUMNS).sum(1)
        parts.append(gradients)
    return th.cat(parts).double().cpu().numpy()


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
