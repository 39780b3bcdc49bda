"""A frozen policy that the trained one should stay near."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_trust.arguments import ArgumentError
from sb3_trust.compat.copies import inference_copy
from sb3_trust.compat.kinds import kind_of
from sb3_trust.hybrid.layout import layout_of
from sb3_trust.networks.calls import PolicyCalls
from sb3_trust.networks.custom import family_of
from sb3_trust.rollout.buffers import episode_starts
from sb3_trust.rollout.data import Batch
from sb3_trust.step.region import TrustRegion


def is_frozen(policy: Any) -> bool:
    return isinstance(policy, th.nn.Module) and getattr(policy, "optimizer", True) is None


def frozen_copy(policy: Any, observation_space: spaces.Space, action_space: spaces.Space) -> Any:
    """On the CPU, without its optimizer, and without the graph that its last call may have left."""
    if not hasattr(policy, "get_distribution"):
        raise ArgumentError(
            f"`reference_policy` must be an actor-critic policy, its model or its zip, not {type(policy).__name__}."
        )
    theirs = policy.observation_space, layout_of(policy).space
    for name, own, its in zip(("observation", "action"), (observation_space, action_space), theirs, strict=True):
        if its != own:
            raise ArgumentError(f"`reference_policy` has the {name}_space {its}, but the model has {own}.")
    return inference_copy(policy)


def reference_outputs(reference: Any, region: TrustRegion, buffer: Any, states: Any) -> tuple[th.Tensor, Any]:
    """Its distribution on each row of the rollout, in the form of the policy's own, and its next LSTM states."""
    starts = episode_starts(buffer)
    rollout, kind, (steps, envs) = region.rollout, kind_of(type(reference)), starts.shape
    calls, parts = PolicyCalls(reference), []
    if kind.recurrent:
        shape = 2, reference.lstm_actor.num_layers, envs, reference.lstm_actor.hidden_size
        states = tuple(
            th.as_tensor(states if np.shape(states) == shape else np.zeros(shape, np.float32), device=rollout.device)
        )
    span = max(region.network.chunk // envs, 1)
    for step in range(0, steps, span):
        block = starts[step : step + span]
        rows = (rollout.first + step * envs + np.arange(block.size).reshape(block.shape)).T.ravel()
        batch = Batch(rollout, th.as_tensor(rows, device=rollout.device), rows)
        masks = calls.arguments(batch) if kind.masked else {}
        if kind.recurrent:
            begins = th.as_tensor(block.T.ravel(), dtype=th.float32, device=rollout.device)
            distribution, states = reference.get_distribution(batch.tensors(), states, begins, **masks)
        else:
            distribution = reference.get_distribution(batch.tensors(), **masks)
        family = family_of(distribution)
        parts.append((batch.rows, family.outputs(distribution)))
    own, (_, found) = region.network.family, parts[0]
    alike = type(family) is type(own) and getattr(family, "squashed", False) == getattr(own, "squashed", False)
    if not alike or found.shape[1] != region.old.outputs(region.chunks[0]).shape[1]:
        raise ValueError("`reference_policy` has another kind of action distribution, so there is no exact KL to it.")
    outputs = found.new_zeros(len(rollout.actions), found.shape[1])
    for rows, part in parts:
        outputs[rows] = part
    return outputs, th.stack(states).cpu().numpy() if kind.recurrent else None
