"""Sets of parameters as flat vectors, and moves that can be taken back."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch as th

Parts = Mapping[th.Tensor, th.Tensor]
"""For each parameter, a tensor of its shape: a gradient, a direction or a value."""


class Vector(NamedTuple):
    flat: th.Tensor
    parts: Parts
    """Views of ``flat``."""


def vector(parameters: list[th.Tensor], device: th.device) -> Vector:
    """A single-precision vector of zeros over ``parameters``."""
    offsets, size = [], 0
    for parameter in parameters:  # A complex number takes two entries, from an even one.
        offsets.append(size + size % 2 * parameter.is_complex())
        size = offsets[-1] + parameter.numel() * (1 + parameter.is_complex())
    flat = th.zeros(size, device=device)

    def part(p: th.Tensor, start: int) -> th.Tensor:
        if p.is_complex():
            return th.view_as_complex(flat[start : start + 2 * p.numel()].view(*p.shape, 2))
        return flat[start : start + p.numel()].view(p.shape)

    return Vector(flat, {p: part(p, start) for p, start in zip(parameters, offsets, strict=True)})


def state_tensors(module: th.nn.Module) -> list[th.Tensor]:
    """The parameters and buffers that can be written in place: not those that are sparse, expanded or still lazy."""
    tensors = (tensor for tensor in (*module.parameters(), *module.buffers()) if not th.nn.parameter.is_lazy(tensor))
    dense = (tensor for tensor in tensors if tensor.layout == th.strided)
    return [x for x in dense if all(stride or size == 1 for stride, size in zip(x.stride(), x.shape, strict=True))]


def require_finite_gradient(gradient: Vector, policy: th.nn.Module, of: str) -> None:
    if gradient.flat.isfinite().all():
        return
    parts = gradient.parts
    names = [name for name, p in policy.named_parameters() if p in parts and not parts[p].isfinite().all()]
    raise ValueError(
        f"Non-finite gradient of the {of} in {', '.join(names)}. The weights and the optimizer are unchanged."
    )


class Checkpoint:
    """Remembers the values of tensors, and sets them in place relative to those values."""

    def __init__(self, tensors: Iterable[th.Tensor]) -> None:
        self.values = {tensor: tensor.detach().clone() for tensor in tensors}

    def displacement(self) -> Parts:
        """How far the floating-point tensors are from here now. Those that did not move are left out."""
        pairs = [(x, value) for x, value in self.values.items() if x.is_floating_point() or x.is_complex()]
        if not pairs or pairs[0][0].is_cpu:
            moved = [not th.equal(*pair) for pair in pairs]
        else:  # One read from the device for them all.
            moved = th.stack([th.ne(*pair).any() for pair in pairs]).tolist()
        return {tensor: tensor.detach() - value for tensor, value in itertools.compress(pairs, moved)}

    def move(self, step: Parts, fraction: float) -> None:
        """Go to ``fraction * step`` from here; at 0, exactly here, whatever ``step`` holds."""
        for tensor, change in step.items():
            tensor.data.copy_(self.values[tensor].add(change, alpha=fraction) if fraction else self.values[tensor])

    def restore(self) -> None:
        for tensor, value in self.values.items():
            tensor.data.copy_(value)

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        """The tensors have the remembered values for the length of a block."""
        now = Checkpoint(self.values)
        try:
            self.restore()
            yield
        finally:
            now.restore()


@contextlib.contextmanager
def undone_on_error(policy: Any) -> Iterator[None]:
    """Any exception puts the policy's weights and its optimizer back."""
    weights, optimizer = Checkpoint(state_tensors(policy)), policy.optimizer
    moments = {
        parameter: {key: x.clone() if th.is_tensor(x) else copy.deepcopy(x) for key, x in state.items()}
        for parameter, state in optimizer.state.items()
    }
    rates = [group["lr"] for group in optimizer.param_groups]
    try:
        yield
    except BaseException:
        weights.restore()
        optimizer.zero_grad()
        optimizer.state.clear()
        optimizer.state.update(moments)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        raise
