"""The network that serves every policy: its own modules, and autograd."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import MlpExtractor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_trust.compat.stock import runs_stock_code
from sb3_trust.compat.switches import setting, without_onednn
from sb3_trust.distributed.world import World
from sb3_trust.networks.calls import calls_for
from sb3_trust.networks.convolutions import LeanConvolutions
from sb3_trust.networks.custom import family_of
from sb3_trust.networks.network import BYTES_PER_OUTPUT, AddGradient, Findings, Pass, Push, chunk_size
from sb3_trust.networks.parameters import Checkpoint, Parts, state_tensors
from sb3_trust.rollout.data import Batch, Rollout, leaves


class AutogradNetwork:
    """Finds the parameters and the chunk size by running the policy on a few samples. Names play no part."""

    def __init__(self, policy: Any, rollout: Rollout, world: World, findings: Findings) -> None:
        self.policy, self.calls, self._findings = policy, calls_for(policy, rollout), findings
        self._joint: list[Pass] = []
        self.calls.check_distribution(rollout)
        self.family = family_of(self.calls.recorded(self.calls.distribution, rollout.probe(2)))
        self.is_slow_to_linearize = self.calls.has_convolutions or self.calls.has_rnn
        if "channels last" not in findings:
            findings["channels last"] = self.calls.has_convolutions and self._takes_channels_last(rollout.probe(2))
        self.calls.channels_last = findings["channels last"]
        if "chunk" not in findings:
            findings["chunk"] = chunk_size(self._bytes_per_sample(rollout.probe(8)), rollout.device)
        self.chunk: int = findings["chunk"]
        self._probe = rollout.probe(min(self.chunk, 64))
        # A parameter that neither side used may yet be used on other samples, as one expert of many is.
        if not all(map(any, zip(*findings.get("uses", [[False]]), strict=True))):
            reached = th.tensor([self._reached(self.outputs), self._reached(self.values)])
            findings["uses"] = world.stack(reached).any(0).tolist()
        uses = list(zip(self.calls.trainable, *findings["uses"], strict=True))
        self.actor_parameters = [parameter for parameter, actor, _ in uses if actor]
        self.critic_parameters = [parameter for parameter, actor, critic in uses if critic and not actor]
        stock = runs_stock_code(policy) and type(policy.mlp_extractor) is MlpExtractor
        self.critic_is_apart = stock and set(self.critic_parameters).isdisjoint(
            parameter
            for part in (policy.pi_features_extractor, policy.mlp_extractor.policy_net, policy.action_net)
            for parameter in part.parameters()
        )

    def outputs(self, batch: Batch) -> th.Tensor:
        with self.calls.same_noise(batch):
            return batch.unpadded(self.family.outputs(self.calls.distribution(batch)))

    def values(self, batch: Batch) -> th.Tensor:
        return batch.unpadded(self.calls.values(batch).reshape(-1, 1))

    def _takes_channels_last(self, batch: Batch) -> bool:
        """An extractor that flattens with ``view`` does not."""
        expected = self.outputs(batch), self.values(batch)
        try:
            with setting(self.calls, "channels_last", True):
                th.testing.assert_close((self.outputs(batch), self.values(batch)), expected, rtol=1e-3, atol=1e-3)
        except AssertionError, RuntimeError:
            return False
        return True

    def _bytes_per_sample(self, batch: Batch) -> float:
        weights, kept = {tensor.untyped_storage().data_ptr() for tensor in state_tensors(self.policy)}, {}

        def note(tensor: th.Tensor) -> th.Tensor:
            if tensor.layout == th.strided and (storage := tensor.untyped_storage()).data_ptr() not in weights:
                kept[storage.data_ptr()] = storage
            return tensor.detach()

        sizes = [sum(4 * x.numel() for x in leaves(batch.tensors()))]
        for function in (self.outputs, self.values):
            with th.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), self._plain_kernels():
                outputs = self.calls.recorded(function, batch)
            sizes += [sum(storage.nbytes() for storage in kept.values()), BYTES_PER_OUTPUT * outputs.numel()]
            kept.clear()
        return max(sizes) / batch.inputs.size

    def _reached(self, function: Callable[[Batch], th.Tensor]) -> list[int]:
        outputs = self.calls.recorded(function, self._probe)
        reached = self.calls.gradients(outputs, th.ones_like(outputs))
        return [int(parameter in reached) for parameter in self.calls.trainable]

    def _pass(self, outputs: th.Tensor, keep: bool = False) -> Pass:
        return Pass(outputs.detach(), lambda cotangent, into: self.calls.pull(outputs, cotangent, into, keep))

    def actor(self, batch: Batch) -> Pass:
        if self._joint:
            return self._joint[0]
        return self._pass(self.calls.recorded(self.outputs, batch))

    def critic(self, batch: Batch, wanted: Parts) -> Pass:
        if self._joint:
            return self._joint[1]
        with self.calls.frozen([parameter for parameter in self.actor_parameters if parameter not in wanted]):
            return self._pass(self.calls.recorded(self.values, batch))

    def jointly(self, losses: dict[str, AddGradient]) -> dict[str, AddGradient]:
        """The actor's and the critic's losses as one, if both can then go through a shared extractor once."""
        if not (len(losses) == 2 and runs_stock_code(self.policy) and self.policy.share_features_extractor):
            return losses

        def both(batch: Batch) -> th.Tensor:
            with self.calls.same_noise(batch):
                values = self.calls.evaluate_actions(batch)[0]
            return th.cat([self.family.outputs(self.policy.action_dist), values.reshape(-1, 1)], dim=1)

        def add_gradient(batch: Batch, scale: float, into: Parts) -> None:
            results = self.calls.recorded(both, batch)
            cotangent = th.zeros_like(results)
            self._joint = [
                Pass(results.detach()[:, part].contiguous(), partial(_add_to, cotangent[:, part]))
                for part in (slice(-1), slice(-1, None))
            ]
            try:
                for loss in losses.values():
                    loss(batch, scale, into)
            finally:
                self._joint = []
            self.calls.pull(results, cotangent, into)

        return {" and the ".join(losses): add_gradient}

    def linearize(self, batch: Batch) -> tuple[Pass, Push]:
        if "twice differentiable" not in self._findings:
            self._findings["twice differentiable"] = self._is_twice_differentiable()
        if self._findings["twice differentiable"]:
            return self._exact(batch)
        forward = self._pass(self.calls.recorded(self.outputs, batch), keep=True)
        return forward, lambda direction: self._central_difference(batch, direction)

    @contextlib.contextmanager
    def _plain_kernels(self) -> Iterator[None]:
        """Fused attention has no second derivative."""
        with sdpa_kernel(SDPBackend.MATH), without_onednn() if self.calls.has_rnn else contextlib.nullcontext():
            yield

    def _exact(self, batch: Batch) -> tuple[Pass, Push]:
        """Jᵀu is linear in u, so differentiating it in u gives Jv."""
        with self._plain_kernels(), LeanConvolutions() if self.calls.has_convolutions else contextlib.nullcontext():
            outputs = self.calls.recorded(self.outputs, batch)
        u = th.zeros_like(outputs, requires_grad=True)
        pulled = th.autograd.grad(outputs, self.actor_parameters, u, create_graph=True, allow_unused=True)
        used = {p: g for p, g in zip(self.actor_parameters, pulled, strict=True) if g is not None and g.requires_grad}

        def push(direction: Parts) -> th.Tensor:
            return th.autograd.grad(list(used.values()), u, [direction[p] for p in used], retain_graph=True)[0]

        return self._pass(outputs, keep=True), push

    def _is_twice_differentiable(self) -> bool:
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
        origin = Checkpoint(direction)
        size, length = (sum(float(x.norm() ** 2) for x in xs.values()) ** 0.5 for xs in (origin.values, direction))
        epsilon = 1e-3 * max(size, 1.0) / max(length, 1e-30)
        ends = []
        for fraction in (epsilon, -epsilon):
            origin.move(direction, fraction)
            ends.append(self.outputs(batch))
        origin.restore()
        return (ends[0] - ends[1]) / (2 * epsilon)


def _add_to(total: th.Tensor, cotangent: th.Tensor, into: Parts) -> None:
    total += cotangent
