"""The fast path's side of an update."""

import torch as th
from gymnasium.spaces import flatdim

from sb3_trust.networks.calls import PolicyCalls
from sb3_trust.networks.mlp.view import Mlp
from sb3_trust.networks.network import BYTES_PER_OUTPUT, Pass, Push, chunk_size
from sb3_trust.networks.parameters import Parts
from sb3_trust.rollout.data import Batch


class MlpNetwork:
    """A ``Network`` whose products run on cached activations.

    Behind an extractor it covers only the layers that follow. ``known`` then has the actor's features for every row.
    """

    critic_is_apart, is_slow_to_linearize = True, False

    def __init__(self, mlp: Mlp, known: th.Tensor | None = None) -> None:
        self._known, self.shared = known, mlp.shared
        self._mlp, self.policy, self.calls, self.family = mlp, mlp.policy, PolicyCalls(mlp.policy), mlp.head.family
        # In the policy's order, like the general path, so that vectors over them mean the same on both.
        actor, critic = {*mlp.actor.parameters, *mlp.head.parameters}, {*mlp.critic.parameters}
        self.actor_parameters = [parameter for parameter in self.calls.trainable if parameter in actor]
        self.critic_parameters = [parameter for parameter in self.calls.trainable if parameter in critic]
        outputs = BYTES_PER_OUTPUT * mlp.policy.action_net.out_features
        self.chunk = chunk_size(max(4 * mlp.actor.width, 4 * mlp.critic.width, outputs), mlp.policy.device)
        if not (mlp.flat or (mlp.shared and known is not None)):
            self.chunk = min(self.chunk, chunk_size(8 * flatdim(mlp.policy.observation_space), mlp.policy.device), 256)
        self._last: tuple[Batch, th.Tensor] | None = None

    def features(self, batch: Batch) -> th.Tensor:
        if self._known is not None:
            return batch.take(self._known)
        if self._last is None or self._last[0] is not batch:
            self._last = batch, th.from_numpy(self._mlp.features(batch.arrays()))
        return self._last[1]

    def reads_features(self, layer: th.nn.Module) -> bool:
        return any(layer.weight is tower.parameters[0] for tower in (self._mlp.actor, self._mlp.critic))

    def evaluate(self, batch: Batch) -> tuple[th.Tensor, th.Tensor]:
        """The values, and the log-probabilities of the batch's actions as SB3 reports them."""
        mlp = self._mlp
        features = self.features(batch) if mlp.shared else th.from_numpy(mlp.critic_features(batch.arrays()))
        log_probs = mlp.head.log_prob(self.outputs(batch), batch.take(batch.rollout.actions))
        return mlp.critic.forward(features)[-1], log_probs

    def outputs(self, batch: Batch) -> th.Tensor:
        return self.actor(batch).outputs

    def values(self, batch: Batch) -> th.Tensor:
        return self._mlp.critic.forward(self.features(batch))[-1]

    def actor(self, batch: Batch) -> Pass:
        return self.linearize(batch)[0]

    def critic(self, batch: Batch, wanted: Parts) -> Pass:
        tower = self._mlp.critic
        trace = tower.forward(self.features(batch))
        return Pass(trace[-1], lambda cotangent, into: tower.pull(trace, cotangent, into))

    def linearize(self, batch: Batch) -> tuple[Pass, Push]:
        tower, head = self._mlp.actor, self._mlp.head
        trace = tower.forward(self.features(batch))

        def pull(cotangent: th.Tensor, into: Parts) -> None:
            last, latent = head.pull(trace, cotangent, into)
            tower.pull(trace, last, into, latent)

        def push(direction: Parts) -> th.Tensor:
            return head.push(trace, *tower.push(trace, direction), direction)

        return Pass(head.outputs(trace, batch.masks()), pull), push
