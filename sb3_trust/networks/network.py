"""What an update needs from a policy's network. There are two implementations: ``autograd`` and ``mlp``."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch as th

from sb3_trust.networks.calls import PolicyCalls
from sb3_trust.networks.families import Family
from sb3_trust.networks.parameters import Parts
from sb3_trust.rollout.data import Batch

CHUNK_BYTES = {"cpu": 32 << 20, "cuda": 1 << 30}
"""What one chunk may keep for its backward pass: to suit a CPU's cache, or to keep a GPU busy."""
MAX_CHUNK = {"cpu": 4096, "cuda": 1 << 18}
KEPT_BYTES = 32 << 20
"""The actor's outputs or features for a rollout are kept up to this size. Beyond it they are computed again."""
BYTES_PER_OUTPUT = 32
"""Each output of the actor passes through several arrays of double precision."""

Pull = Callable[[th.Tensor, Parts], None]
"""``pull(c, into)`` adds Jᵀc to ``into``, where J is the Jacobian of a pass's outputs in the parameters."""
Push = Callable[[Parts], th.Tensor]
"""``push(v)`` returns Jv."""
AddGradient = Callable[[Batch, float, Parts], None]
"""``add(batch, scale, into)`` adds ``scale`` times the gradient of a loss, summed over the batch."""


class Pass(NamedTuple):
    outputs: th.Tensor
    pull: Pull


class Network(Protocol):
    """Lasts for one update."""

    policy: Any
    calls: PolicyCalls
    family: Family
    actor_parameters: list[th.Tensor]
    """The trainable parameters that the action distribution depends on."""
    critic_parameters: list[th.Tensor]
    """All other trainable parameters that the value depends on."""
    critic_is_apart: bool
    """Whether it is certain that changing ``critic_parameters`` leaves the action distribution as it is."""
    is_slow_to_linearize: bool
    """Whether Jv costs several passes, as it does through a convolution or an LSTM."""
    chunk: int
    """How many samples fit in memory at once."""

    def outputs(self, batch: Batch) -> th.Tensor: ...

    def values(self, batch: Batch) -> th.Tensor: ...

    def actor(self, batch: Batch) -> Pass:
        """A pass whose ``pull`` can be called once."""

    def critic(self, batch: Batch, wanted: Parts) -> Pass:
        """The same for a column of values, differentiated in the keys of ``wanted`` alone."""

    def linearize(self, batch: Batch) -> tuple[Pass, Push]:
        """The actor's pass with both products, for any number of calls while the parameters stay put."""


def chunk_size(bytes_per_sample: float, device: th.device) -> int:
    kind = "cpu" if device.type == "cpu" else "cuda"
    return int(min(max(CHUNK_BYTES[kind] // max(bytes_per_sample, 1), 1), MAX_CHUNK[kind]))


class Findings(dict[str, Any]):
    """What probing a policy found, by name. It is kept for as long as the policy has the same parts."""

    _parts: tuple[Any, ...] = ()
    _stamp: tuple[Any, ...] = ()

    def about(self, policy: Any) -> Findings:
        parameters = list(policy.parameters())
        parts = (*policy.modules(), *parameters)
        stamp = (*map(id, parts), *((p.requires_grad, p.device, p.dtype) for p in parameters))
        if stamp != self._stamp:
            self.clear()
            self._parts, self._stamp = parts, stamp  # While the parts are held, nothing else can get their ids.
        return self
