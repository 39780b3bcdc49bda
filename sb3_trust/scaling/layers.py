"""Finds the layers that read observations, wherever they are in a policy, and reads what they are given."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_trust.compat.untrained import CONVOLUTIONS, weight_and_bias
from sb3_trust.networks.calls import PolicyCalls
from sb3_trust.networks.parameters import Checkpoint
from sb3_trust.rollout.data import Batch

_MOST_ROWS = 1 << 14
"""Of a batch of images or tokens, about this many positions are read."""


class InputLayers(NamedTuple):
    """Layers that are given the same input, as the actor's and the critic's first usually are."""

    modules: list[nn.Module]
    method: str
    """The method of ``PolicyCalls`` that reaches the first of them."""
    fixed: np.ndarray
    """The inputs that no trainable parameter changes. In a MultiInputPolicy, the others come from a CNN."""
    per_sample: bool
    """Whether an input is one number for each sample, as a channel of an image is not."""

    def read(self, calls: PolicyCalls, batch: Batch) -> th.Tensor:
        """A column for each input. The policy runs only as far as this layer."""

        def stop(module: nn.Module, args: Any) -> None:
            raise _Reached(_columns(module, args[0]))

        with _hooked(self.modules[:1], stop), calls.same_noise(batch):
            try:
                getattr(calls, self.method)(batch)
            except _Reached as reached:
                (values,) = reached.args
                return batch.unpadded(values) if self.per_sample else values[:: len(values) // _MOST_ROWS | 1]
        return th.zeros(len(batch.rows), len(self.fixed))


class _Reached(Exception):
    pass


def find_input_layers(calls: PolicyCalls, batch: Batch) -> list[InputLayers]:
    """The layers with inputs that stay the same when every trainable parameter is changed."""
    candidates = [module for module in calls.policy.modules() if is_scalable(module)]
    seen, weights = _inputs(calls, batch, candidates), Checkpoint(calls.trainable)
    changed = []
    try:
        # A unit that is saturated or off may stay so under one change, but not under both.
        for change in (lambda x: x.abs() + 0.01, lambda x: th.full_like(x, 0.37 * (x.dim() < 2))):
            for parameter, value in weights.values.items():
                parameter.copy_(change(value))
            changed.append(_inputs(calls, batch, candidates))
    finally:
        weights.restore()
    groups: list[InputLayers] = []
    for module, (method, values) in seen.items():
        if not all(module in other and other[module][1].shape == values.shape for other in changed):
            continue
        fixed = th.cat([values == other[module][1] for other in changed]).all(0).cpu().numpy()
        twins = (x for x in groups if fixed.all() and x.fixed.all() and th.equal(seen[x.modules[0]][1], values))
        if twin := next(twins, None):
            twin.modules.append(module)
        elif fixed.any():
            groups.append(InputLayers([module], method, fixed, len(values) == batch.inputs.size))
    return groups


def is_scalable(module: Any) -> bool:
    """Whether it is a plain layer of torch's, with trainable single-precision weights."""
    if type(module) not in (nn.Linear, nn.LSTM, *CONVOLUTIONS) or getattr(module, "groups", 1) != 1:
        return False
    weight = weight_and_bias(module)[0]
    return isinstance(weight, nn.Parameter) and weight.requires_grad and weight.dtype == th.float32


def is_head(module: Any) -> bool:
    return type(module) is nn.Linear and is_scalable(module) and trainable(module)[1] is not None


def trainable(module: nn.Module) -> tuple[th.Tensor, th.Tensor | None]:
    weight, bias = weight_and_bias(module)
    return weight, bias if bias is not None and bias.requires_grad else None


def _inputs(calls: PolicyCalls, batch: Batch, modules: list[nn.Module]) -> dict[nn.Module, tuple[str, th.Tensor]]:
    """The input of each module whose weights are used once in a pass, and the first pass that uses them."""
    found: dict[nn.Module, tuple[str, th.Tensor]] = {}
    for method in ("distribution", "values"):
        given: list[tuple[nn.Module, th.Tensor]] = []

        def note(module: nn.Module, args: Any, given: Any = given) -> None:
            if args and isinstance(args[0], th.Tensor):
                given.append((module, _columns(module, args[0]).clone()))

        with _hooked(modules, note), calls.same_noise(batch):
            getattr(calls, method)(batch)
        for module, values in given:
            uses = (x for other, x in given if weight_and_bias(other)[0] is weight_and_bias(module)[0])
            tied = any(weight_and_bias(other)[0] is weight_and_bias(module)[0] for other in found)
            if not tied and all(th.equal(x, values) for x in uses):
                found[module] = method, values
    return found


def _columns(module: Any, given: th.Tensor) -> th.Tensor:
    if isinstance(module, CONVOLUTIONS):
        given = given.movedim(-1 - len(module.kernel_size), -1)
    elif isinstance(module, nn.LSTM) and not module.batch_first:
        given = given.movedim(0, -2)
    return given.reshape(-1, given.shape[-1])


@contextlib.contextmanager
def _hooked(modules: list[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(hook))
        yield
