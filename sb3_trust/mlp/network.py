"""The fast path's side of an update."""

import torch as th

from sb3_trust.mlp.view import Mlp
from sb3_trust.policy.network import Pass, Push, chunk_size
from sb3_trust.policy.parameters import Parts
from sb3_trust.policy.samples import Batch, Samples


class MlpNetwork:
    """A ``Network`` whose products run on cached activations."""

    def __init__(self, mlp: Mlp, samples: Samples) -> None:
        self._mlp, self._samples, self.family = mlp, samples, mlp.head.family
        # In the policy's order, like the general path, so that vectors over them mean the same on both.
        trainable: list[th.Tensor] = [parameter for parameter in mlp.policy.parameters() if parameter.requires_grad]
        actor, critic = {*mlp.actor.parameters, *mlp.head.parameters}, {*mlp.critic.parameters}
        self.actor_parameters = [parameter for parameter in trainable if parameter in actor]
        self.critic_parameters = [parameter for parameter in trainable if parameter in critic]
        self.chunk = chunk_size(4 * max(mlp.actor.width, mlp.critic.width))
        self._last: tuple[Batch, th.Tensor] | None = None

    def _features(self, batch: Batch) -> th.Tensor:
        if self._last is None or self._last[0] is not batch:
            self._last = batch, th.from_numpy(self._mlp.features(self._samples.observations(batch)))
        return self._last[1]

    def outputs(self, batch: Batch) -> th.Tensor:
        return self.actor(batch).outputs

    def actor(self, batch: Batch) -> Pass:
        return self.linearize(batch)[0]

    def critic(self, batch: Batch, wanted: Parts) -> Pass:
        tower = self._mlp.critic
        trace = tower.forward(self._features(batch))
        return Pass(trace[-1], lambda cotangent, into: tower.pull(trace, cotangent, into))

    def linearize(self, batch: Batch) -> tuple[Pass, Push]:
        tower, head = self._mlp.actor, self._mlp.head
        trace = tower.forward(self._features(batch))

        def pull(cotangent: th.Tensor, into: Parts) -> None:
            last, latent = head.pull(trace, cotangent, into)
            tower.pull(trace, last, into, latent)

        def push(direction: Parts) -> th.Tensor:
            return head.push(trace, *tower.push(trace, direction), direction)

        return Pass(head.outputs(trace, self._samples.masks(batch)), pull), push
