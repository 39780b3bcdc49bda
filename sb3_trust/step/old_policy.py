"""The policy that an update starts from."""

import numpy as np
import torch as th

from sb3_trust.networks.network import KEPT_BYTES, Network
from sb3_trust.networks.parameters import Checkpoint, state_tensors
from sb3_trust.rollout.data import Batch, Rollout
from sb3_trust.rollout.sequences import Sequences


class OldPolicy:
    """A snapshot of the network as it is now: π_old. ``quick`` is a cheaper way to its present outputs."""

    def __init__(self, network: Network, rollout: Rollout, chunks: list[Batch], quick: Network | None) -> None:
        self._network, self.family, rows = network, network.family, len(rollout.actions)
        critic = set(network.critic_parameters)
        self.weights = Checkpoint(tensor for tensor in state_tensors(network.policy) if tensor not in critic)
        self._all_weights: Checkpoint | None = None
        self.actions = self.family.encode(rollout.actions)
        self.log_probs = th.empty(rows, dtype=th.float64, device=rollout.device)
        self._outputs: th.Tensor | None = None
        for batch in [*chunks, *rollout.cut(np.arange(rollout.first), network.chunk)]:
            outputs = (quick or network).outputs(batch)
            self.log_probs[batch.rows] = self.family.log_prob(outputs.double(), batch.take(self.actions))
            if batch is chunks[0]:
                # The outputs for a sequence depend on where it was cut, so they cannot be computed again.
                if outputs[0].nbytes * rows <= KEPT_BYTES or isinstance(rollout, Sequences):
                    self._outputs = outputs.new_empty(rows, outputs.shape[1])
                else:
                    self._all_weights = Checkpoint(state_tensors(network.policy))
            if self._outputs is not None:
                self._outputs[batch.rows] = outputs

    def outputs(self, batch: Batch) -> th.Tensor:
        if self._outputs is not None:
            return batch.take(self._outputs)
        assert self._all_weights is not None
        with self._all_weights.visited():
            return self._network.outputs(batch)
