"""An action space as one flat row of numbers: first the discrete choices, counted from 0, and then the Box entries."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
NESTED = (spaces.Dict, spaces.Tuple)

Path = tuple[Any, ...]


def is_hybrid(space: spaces.Space) -> bool:
    """Whether a policy needs an ``ActionLayout`` to act in it."""
    if isinstance(space, spaces.MultiBinary):
        return not isinstance(space.n, int)
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1:
        return True
    return isinstance(space, NESTED) or bool(np.any(getattr(space, "start", 0)))


def leaves(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The spaces inside any nest of Dicts and Tuples, in order, each with the keys that lead to it."""
    if not isinstance(space, NESTED):
        yield path, space
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from leaves(part, (*path, key))


class Part(NamedTuple):
    path: Path
    space: Any
    columns: slice
    """Its place in the flat row."""
    sizes: list[int]
    """The number of options of each of its choices. A bit has two, and a Box has no choices."""


class ActionLayout:
    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        found = [(path, part, _sizes(part)) for path, part in leaves(space)]
        self.sizes = [size for *_, sizes in found for size in sizes]
        self.parts: list[Part] = []
        next_column = {False: 0, True: len(self.sizes)}
        for path, part, sizes in found:
            first = next_column[not sizes]
            next_column[not sizes] += int(np.prod(part.shape))
            self.parts.append(Part(path, part, slice(first, next_column[not sizes]), sizes))
        self.n_continuous = next_column[True] - len(self.sizes)
        self._decoders = [_decoder(part) for part in self.parts]
        self.nest = _nester(space)
        """From a value for each of ``parts`` to the Dicts and Tuples of the space."""
        self._scalar_boxes = [i for i, part in enumerate(self.parts) if not part.sizes and not part.space.shape]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.space,)

    def flat_space(self) -> spaces.Box | spaces.MultiDiscrete:
        """The space of the flat rows, which the policy's network and the rollout buffer work in."""
        if not self.n_continuous:
            return spaces.MultiDiscrete(self.sizes)
        boxes, largest = [part.space for part in self.parts if not part.sizes], np.finfo(np.float32).max
        low = np.concatenate([np.zeros(len(self.sizes)), *(box.low.ravel() for box in boxes)])
        high = np.concatenate([np.array(self.sizes) - 1, *(box.high.ravel() for box in boxes)])
        return spaces.Box(low.clip(-largest, largest).astype("f"), high.clip(-largest, largest).astype("f"))

    def batched(self, rows: np.ndarray) -> Any:
        """The actions as Gymnasium's vector environments take them: one nest, with an array for each part."""
        return self.nest([decode(rows) for decode in self._decoders])

    def each(self, rows: np.ndarray) -> Any:
        """The actions as SB3's VecEnvs take them: a list of nests, or an array if the space is not nested."""
        arrays = [decode(rows) for decode in self._decoders]
        if not self.parts[0].path:
            return arrays[0]
        for index in self._scalar_boxes:  # A Box holds arrays, also where they have no axes.
            arrays[index] = [np.asarray(value) for value in arrays[index]]
        return [self.nest([array[row] for array in arrays]) for row in range(len(rows))]


def layout_of(policy: Any) -> ActionLayout:
    """Of the space that any policy's ``predict`` acts in. A hybrid policy's ``action_space`` is the flat one."""
    return getattr(policy, "action_layout", None) or ActionLayout(policy.action_space)


def only(actions: Any) -> Any:
    """The action of a batch of one."""
    return actions[0] if isinstance(actions, list) else actions.squeeze(0)


def _sizes(space: Any) -> list[int]:
    if isinstance(space, spaces.Box):
        return []
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()


def _decoder(part: Part) -> Callable[[np.ndarray], Any]:
    """From flat rows to a new array of the part's values. It runs at every step, so it makes no idle call."""
    space, dtype = part.space, part.space.dtype
    index = np.s_[:, part.columns if space.shape else part.columns.start]
    shape = (-1, *space.shape) if len(space.shape) > 1 else None

    def take(rows: np.ndarray) -> np.ndarray:
        return rows[index] if shape is None else rows[index].reshape(shape)

    if not part.sizes:
        low, high = space.low[None], space.high[None]
        return lambda rows: np.minimum(np.maximum(take(rows), low), high).astype(dtype, copy=False)
    if np.any(start := getattr(space, "start", 0)):
        return lambda rows: (take(rows).astype(np.int64) + start).astype(dtype, copy=False)
    return lambda rows: take(rows).astype(dtype)


def _nester(space: Any) -> Callable[[Sequence[Any]], Any]:
    if not isinstance(space, NESTED):
        return lambda values: values[0]
    keys = list(space.keys()) if isinstance(space, spaces.Dict) else None
    join: Any = tuple if keys is None else lambda values: dict(zip(keys, values, strict=False))
    children = list(space.values() if isinstance(space, spaces.Dict) else space)
    if not any(isinstance(child, NESTED) for child in children):
        return join
    ends = np.cumsum([len(list(leaves(child))) for child in children]).tolist()
    inner = list(zip(map(_nester, children), map(slice, [0, *ends[:-1]], ends, strict=True), strict=True))
    return lambda values: join([nest(values[own]) for nest, own in inner])
