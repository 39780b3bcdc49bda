"""One update's standard coordinates, and the changes of weights that go with them."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_trust.compat.untrained import is_untrained, weight_and_bias
from sb3_trust.distributed.world import World
from sb3_trust.networks.mlp.network import MlpNetwork
from sb3_trust.networks.network import Findings, Network
from sb3_trust.networks.parameters import Parts
from sb3_trust.rollout.data import Batch, Rollout, leaves
from sb3_trust.scaling.coordinates import Coordinates, InputScale, OutputScale, along_inputs, by_input
from sb3_trust.scaling.inputs import Inputs
from sb3_trust.scaling.layers import InputLayers, find_input_layers, is_head, trainable
from sb3_trust.scaling.rewards import Returns
from sb3_trust.scaling.statistics import REACH, summary, without_outliers


def survey(rollout: Rollout, chunk: int) -> list[Batch]:
    """The samples that statistics are taken from: up to 2,048, and fewer of large observations."""
    width = sum(array[0].size for array in leaves(rollout.observations))
    return rollout.survey(chunk, min(max(1_000_000 // width, 64), 2048))


class InputScaling:
    """The scales of the layers that read observations. ``saved`` is the last update's ``state()``."""

    def __init__(
        self,
        network: Network,
        batches: list[Batch],
        gradients: np.ndarray | None,
        saved: list[dict[str, Any]],
        findings: Findings,
        world: World,
    ) -> None:
        self._network = network
        if "input layers" not in findings:
            findings["input layers"] = find_input_layers(network.calls, batches[0].rollout.probe(16))
        self._groups: list[InputLayers] = findings["input layers"]
        self._inputs = [
            Inputs(**(saved[index] if index < len(saved) else {})).observe(
                self._read(group, batches), gradients if group.per_sample else None, len(group.modules), world
            )
            for index, group in enumerate(self._groups)
        ]
        self._sizes = [self._weight_sizes(group) for group in self._groups]
        self._shrunk = False
        self.scales: list[InputScale] = []
        self._starts: dict[nn.Module, InputScale] = {}
        for group, inputs in zip(self._groups, self._inputs, strict=True):
            centre, spread, gain = inputs.scales(self._usual_size(group, inputs))
            # Images keep the small contrast that convolutions are drawn for. Magnified, they were learned far slower.
            size = 1 / REACH if isinstance(group.modules[0], nn.Conv2d) else 1
            columns = np.where(group.fixed, [centre, size * gain, size * gain * gain * spread], [[0], [1], [1]])
            for module in group.modules:
                weight, bias = trainable(module)
                centres, gains, first_gains = th.as_tensor(columns).to(weight)
                self.scales.append(InputScale(weight, bias, centres, gains))
                self._starts[module] = InputScale(weight, bias, centres, first_gains)

    def _read(self, group: InputLayers, batches: list[Batch]) -> np.ndarray:
        if isinstance(self._network, MlpNetwork) and self._network.reads_features(group.modules[0]):
            values = [self._network.features(batch) for batch in batches]
        else:
            values = [group.read(self._network.calls, batch) for batch in batches]
        # Column by column in memory: NumPy reduces along a long axis several times faster.
        return th.cat(values).cpu().numpy().astype(np.float64, order="F")

    def _usual_size(self, group: InputLayers, inputs: Inputs) -> Any:
        """1, unless the inputs are all smaller than that, or the observation space says that one is."""
        alike = [
            x for other, x in zip(self._groups, self._inputs, strict=True) if other.per_sample and group.per_sample
        ]
        size = min(max(x.reach().max() for x in alike or [inputs]) * 3, 1) or 1.0
        space = self._network.policy.observation_space
        if not (isinstance(space, spaces.Box) and group.per_sample and space.low.size == len(group.fixed)):
            return size
        half = (space.high.astype(np.float64) - space.low).ravel() / 2
        return np.where(half > 0, np.minimum(size, half), size)

    @staticmethod
    def _weight_sizes(group: InputLayers) -> np.ndarray:
        """The root mean square of each layer's weights on each input."""
        weights = [weight_and_bias(module)[0].detach().transpose(0, 1).flatten(1) for module in group.modules]
        return th.stack([weight.square().mean(1).sqrt() for weight in weights]).double().cpu().numpy() * group.fixed

    def start(self, parameters: list[th.Tensor]) -> None:
        """Read the untrained weights among these as standard coordinates. An input that does not vary gets none."""
        values = {parameter: parameter.data for parameter in parameters}
        for module, scale in self._starts.items():
            if scale.weight in values and is_untrained(self._network.policy, module):
                Coordinates([scale]).to_raw(values)()
        self._sizes = [self._weight_sizes(group) for group in self._groups]

    def shrinking(self, parameters: list[th.Tensor]) -> Parts:
        """A step that shrinks, by at most half, those of these weights whose inputs have outgrown them.

        It keeps the layer's output as it was where the inputs used to be.
        """
        step: dict[th.Tensor, th.Tensor] = {}
        for group, inputs, before in zip(self._groups, self._inputs, self._sizes, strict=True):
            if (inputs.excess(before) == 1).all():
                continue
            now, self._shrunk = self._weight_sizes(group), True
            wanted = before / inputs.excess(before)
            cuts = np.where(now > 1.01 * wanted, 1 - np.maximum(wanted / np.maximum(now, 1e-30), 0.5), 0)
            for module, cut in zip(group.modules, cuts, strict=True):
                weight, bias = trainable(module)
                if weight in set(parameters) and cut.any():
                    step[weight] = -weight * along_inputs(th.as_tensor(cut).to(weight), weight)
                    if bias is not None:
                        step[bias] = -by_input(step[weight]) @ th.as_tensor(inputs.anchor).to(weight)
        return step

    def state(self) -> list[dict[str, Any]]:
        """What to keep for the next update, once any shrinking is done."""
        return [
            inputs.after_shrinking(before, self._weight_sizes(group) if self._shrunk else before).state()
            for group, inputs, before in zip(self._groups, self._inputs, self._sizes, strict=True)
        ]


def scale_values(
    policy: Any,
    columns: dict[str, th.Tensor],
    saved: dict[str, Any],
    largest_value: float,
    may_move: bool,
    world: World,
) -> tuple[float, bool, dict[str, Any]]:
    """The unit of values, whether the value head was changed, and what to keep for the next update.

    If it ``may_move``, an untrained value head starts in that unit. And a critic whose values are far larger than
    the rewards can explain, as after a wild reward or a change of unit, is scaled back together with its targets.
    """
    table = th.stack([columns["returns"], columns["values"]]).cpu().numpy().astype(np.float64)
    newest = summary(without_outliers(table.T), world)
    head: Any = getattr(policy, "value_net", None)
    size = float(np.hypot(*newest[:, 1]))
    movable = may_move and is_head(head)
    untrained = movable and not saved and is_untrained(policy, head)
    factor = largest_value / size if movable and size > 3 * largest_value and (largest_value or untrained) else 1.0
    returns = Returns(**saved).observe(factor * newest[:, :1])
    unit = returns.unit(largest_value)
    if factor != 1:
        columns["returns"] = factor * columns["returns"]
    if untrained:
        head.weight.mul_(unit / 10)
        head.bias.fill_(factor * newest[0, 0])
    elif factor != 1:
        head.weight.mul_(factor)
        head.bias.mul_(factor)
    return unit or 1.0, untrained or factor != 1, vars(returns)


def head_scales(head: Any, unit: th.Tensor) -> list[OutputScale]:
    return [OutputScale(head.weight, head.bias, unit)] if is_head(head) and head.bias.shape == unit.shape else []
