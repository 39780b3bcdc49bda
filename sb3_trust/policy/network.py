"""What an update needs from a policy's network, and the implementation that serves every policy: autograd."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

import torch as th
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_trust.distributed import World
from sb3_trust.policy.families import Family, family_of
from sb3_trust.policy.parameters import Origin, Parts, state_tensors
from sb3_trust.policy.samples import Batch, Samples
from sb3_trust.switches import same_noise, setting, without_onednn

CHUNK_BYTES = 24 << 20
"""What one chunk may keep for its backward pass. An update's peak is a few times this."""
MAX_CHUNK = 4096

T = TypeVar("T")
Pull = Callable[[th.Tensor, Parts], None]
"""``pull(c, into)`` adds Jᵀc to ``into``, where J is the Jacobian of a pass's outputs in the parameters."""
Push = Callable[[Parts], th.Tensor]
"""``push(v)`` returns Jv."""


class Pass(NamedTuple):
    outputs: th.Tensor
    pull: Pull


class Network(Protocol):
    family: Family
    actor_parameters: list[th.Tensor]
    """The trainable parameters that the action distribution depends on."""
    critic_parameters: list[th.Tensor]
    """All other trainable parameters that the value depends on."""
    chunk: int
    """How many samples fit in memory at once."""

    def outputs(self, batch: Batch) -> th.Tensor: ...

    def actor(self, batch: Batch) -> Pass:
        """A pass whose ``pull`` can be called once."""

    def critic(self, batch: Batch, wanted: Parts) -> Pass:
        """The same for a column of values, differentiated in the keys of ``wanted`` alone."""

    def linearize(self, batch: Batch) -> tuple[Pass, Push]:
        """The actor's pass with both products, for any number of calls while the parameters stay put."""


def chunk_size(bytes_per_sample: float) -> int:
    return int(min(max(CHUNK_BYTES // max(bytes_per_sample, 1), 1), MAX_CHUNK))


class AutogradNetwork:
    """Finds the parameters and the chunk size by running the policy on a few samples. Names play no part."""

    def __init__(self, samples: Samples, world: World) -> None:
        self._samples = samples
        self._trainable: list[th.Tensor] = [p for p in samples.policy.parameters() if p.requires_grad]
        self._recurrent = any(isinstance(module, nn.RNNBase) for module in samples.policy.modules())
        self._seed = zlib.crc32(samples.returns.cpu().numpy().tobytes())
        samples.check_distribution(samples.spread(16))
        self.family = family_of(self._record(samples.distribution, samples.spread(2)))
        self.chunk = chunk_size(self._bytes_per_sample())
        self._probe = samples.spread(min(self.chunk, 64))
        reached = th.tensor([self._reached(self.outputs), self._reached(self._values)])
        in_actor, in_critic = world.stack(reached).any(0).tolist()
        self.actor_parameters = [p for p, used in zip(self._trainable, in_actor, strict=True) if used]
        self.critic_parameters = [
            p for p, used, taken in zip(self._trainable, in_critic, in_actor, strict=True) if used and not taken
        ]

    def outputs(self, batch: Batch) -> th.Tensor:
        with same_noise(self._seed + int(batch.inputs.flat[0])):
            return batch.unpadded(self.family.outputs(self._samples.distribution(batch)))

    def _values(self, batch: Batch) -> th.Tensor:
        return batch.unpadded(self._samples.values(batch).reshape(-1, 1))

    def _bytes_per_sample(self) -> float:
        weights = {tensor.untyped_storage().data_ptr() for tensor in state_tensors(self._samples.policy)}
        batch, kept = self._samples.spread(8), {}

        def note(tensor: th.Tensor) -> th.Tensor:
            if tensor.layout == th.strided and (storage := tensor.untyped_storage()).data_ptr() not in weights:
                kept[storage.data_ptr()] = storage
            return tensor.detach()

        sizes = []
        for function in (self.outputs, self._values):
            with th.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), self._plain_kernels():
                self._record(function, batch)
            sizes.append(sum(storage.nbytes() for storage in kept.values()))
            kept.clear()
        inputs = self._samples.tensors(batch)
        sizes.append(sum(4 * x.numel() for x in (inputs.values() if isinstance(inputs, dict) else [inputs])))
        return max(sizes) / batch.inputs.size

    def _reached(self, function: Callable[[Batch], th.Tensor]) -> list[int]:
        outputs = self._record(function, self._probe)
        reached = self._backward(outputs, th.ones_like(outputs))
        return [int(parameter in reached) for parameter in self._trainable]

    def _record(self, function: Callable[[Batch], T], batch: Batch) -> T:
        with th.enable_grad(), contextlib.ExitStack() as stack:
            if self._recurrent:  # cuDNN's RNNs have no backward pass in eval mode.
                stack.enter_context(setting(th.backends.cudnn, "enabled", False))
            distribution = getattr(self._samples.policy, "action_dist", None)
            if hasattr(distribution, "learn_features"):  # SB3 hides from autograd that the actor moves gSDE's variance.
                stack.enter_context(setting(distribution, "learn_features", True))
            return function(batch)

    def _backward(self, outputs: th.Tensor, cotangent: th.Tensor, keep: bool = False) -> Parts:
        """Through ``backward``, as PPO goes: some layers do not support ``autograd.grad``."""
        for parameter in self._trainable:
            parameter.grad = None
        if outputs.requires_grad:
            outputs.backward(cotangent.to(outputs.dtype), retain_graph=keep)
        gradients = {parameter: parameter.grad for parameter in self._trainable if parameter.grad is not None}
        for parameter in gradients:
            parameter.grad = None
        return gradients

    def _pass(self, outputs: th.Tensor, keep: bool = False) -> Pass:
        def pull(cotangent: th.Tensor, into: Parts) -> None:
            for parameter, gradient in self._backward(outputs, cotangent, keep).items():
                if parameter in into:
                    into[parameter].add_(gradient)

        return Pass(outputs.detach(), pull)

    def actor(self, batch: Batch) -> Pass:
        return self._pass(self._record(self.outputs, batch))

    def critic(self, batch: Batch, wanted: Parts) -> Pass:
        others = [parameter for parameter in self.actor_parameters if parameter not in wanted]
        try:
            for parameter in others:
                parameter.requires_grad_(False)
            return self._pass(self._record(self._values, batch))
        finally:
            for parameter in others:
                parameter.requires_grad_(True)

    def linearize(self, batch: Batch) -> tuple[Pass, Push]:
        if self._twice_differentiable:
            return self._exact(batch)
        forward = self._pass(self._record(self.outputs, batch), keep=True)
        return forward, lambda direction: self._central_difference(batch, direction)

    @contextlib.contextmanager
    def _plain_kernels(self) -> Iterator[None]:
        """Fused attention has no second derivative."""
        with sdpa_kernel(SDPBackend.MATH), without_onednn() if self._recurrent else contextlib.nullcontext():
            yield

    def _exact(self, batch: Batch) -> tuple[Pass, Push]:
        """Jᵀu is linear in u, so differentiating it in u gives Jv."""
        with self._plain_kernels():
            outputs = self._record(self.outputs, batch)
        u = th.zeros_like(outputs, requires_grad=True)
        pulled = th.autograd.grad(outputs, self.actor_parameters, u, create_graph=True, allow_unused=True)
        used = {p: g for p, g in zip(self.actor_parameters, pulled, strict=True) if g is not None and g.requires_grad}

        def push(direction: Parts) -> th.Tensor:
            return th.autograd.grad(list(used.values()), u, [direction[p] for p in used], retain_graph=True)[0]

        return self._pass(outputs, keep=True), push

    @cached_property
    def _twice_differentiable(self) -> bool:
        """Whether ``_exact`` works. A layer with no second derivative may raise, or silently drop out of Jv."""
        try:
            forward, push = self._exact(self._probe)
            u = th.randn(forward.outputs.shape, generator=th.Generator().manual_seed(0)).to(forward.outputs)
            pulled = {parameter: th.zeros_like(parameter) for parameter in self.actor_parameters}
            forward.pull(u, pulled)
            # Test ⟨u, Jv⟩ = ⟨Jᵀu, v⟩ with a v in which every tensor counts about equally.
            squares = {parameter: float(part.norm() ** 2) for parameter, part in pulled.items()}
            floor = 1e-8 * max(squares.values()) + 1e-30
            pushed = push({parameter: part / (squares[parameter] + floor) for parameter, part in pulled.items()})
        except RuntimeError:
            return False
        return abs(float((u * pushed).sum()) - sum(square / (square + floor) for square in squares.values())) < 0.01

    def _central_difference(self, batch: Batch, direction: Parts) -> th.Tensor:
        origin = Origin(direction)
        size, length = (sum(float(x.norm() ** 2) for x in xs.values()) ** 0.5 for xs in (origin.values, direction))
        epsilon = 1e-3 * max(size, 1.0) / max(length, 1e-30)
        ends = []
        for fraction in (epsilon, -epsilon):
            origin.move(direction, fraction)
            ends.append(self.outputs(batch))
        origin.restore()
        return (ends[0] - ends[1]) / (2 * epsilon)
