"""``predict(deterministic=True)`` as one module that torch can trace."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn.functional import linear

from sb3_trust.compat.copies import inference_copy
from sb3_trust.compat.kinds import kind_of
from sb3_trust.compat.stock import is_stock
from sb3_trust.exporting.observations import Entry
from sb3_trust.hybrid.layout import layout_of

_BATCH = 3
"""The size of the example. torch takes a size of 1 to be fixed."""


class Actor(nn.Module):
    """Takes the observation, then any masks, then any LSTM state. Returns the action, then any next state."""

    def __init__(self, policy: Any, entries: dict[Any, Entry]) -> None:
        super().__init__()
        for method in ("predict", "obs_to_tensor"):
            if not is_stock(policy, method):
                raise ValueError(
                    f"{type(policy).__name__} overrides {method}(), which works on NumPy arrays and cannot be "
                    "exported. Move the change into _predict(), which works on tensors."
                )
        self.policy, self._kind = inference_copy(policy), kind_of(type(policy))
        self._keys, self.entries = list(entries), nn.ModuleList(entries.values())
        self._layout, self._hybrid = layout_of(policy), hasattr(policy, "action_layout")
        if self._kind.recurrent and is_stock(policy, "_process_sequence"):
            self.policy._process_sequence = _lstm_step
        self.eval()

    def example(self) -> tuple[Any, ...]:
        entries: Any = self.entries
        arrays = [th.from_numpy(np.zeros((_BATCH, *entry.shape), entry.dtype)) for entry in entries]
        inputs: list[Any] = [arrays[0] if self._keys == [None] else dict(zip(self._keys, arrays, strict=True))]
        if self._kind.masked:
            inputs.append(th.ones(_BATCH, sum(self._layout.sizes), dtype=th.bool))
        if self._kind.recurrent:
            lstm = self.policy.lstm_actor
            inputs += [th.zeros(lstm.num_layers, _BATCH, lstm.hidden_size) for _ in range(2)]
        return tuple(inputs)

    def batch_axes(self, batch: Any) -> tuple[Any, ...]:
        """``dynamic_shapes`` for the example."""
        observation = {0: batch} if self._keys == [None] else {key: {0: batch} for key in self._keys}
        return (observation, *[{0: batch}] * self._kind.masked, *[{1: batch}] * (2 * self._kind.recurrent))

    def names(self) -> list[str]:
        """Of the flattened inputs, and then the outputs. One of ours that a Dict also uses gets an underscore."""
        keys, states = [str(key) for key in self._keys if key is not None], ["lstm_hidden", "lstm_cell"]
        states *= self._kind.recurrent
        inputs = ["observation"] * (not keys) + ["action_masks"] * self._kind.masked + states
        outputs = [".".join(map(str, ("action", *part.path))) for part in self._layout.parts]
        outputs += [f"next_{name}" for name in states]

        def free(name: str) -> str:
            return free(f"{name}_") if name in keys else name

        return [*keys, *map(free, inputs + outputs)]

    def forward(self, *inputs: Any) -> Any:
        given, *rest = inputs
        if self._keys == [None]:
            observation = self.entries[0](given)
        else:
            observation = {key: entry(given[key]) for key, entry in zip(self._keys, self.entries, strict=True)}
        masks = {"action_masks": rest.pop(0)} if self._kind.masked else {}
        if not self._kind.recurrent:
            return self._for_env(self.policy._predict(observation, deterministic=True, **masks))
        starts = th.zeros(rest[0].shape[1])
        actions, states = self.policy._predict(observation, tuple(rest), starts, deterministic=True, **masks)
        return self._for_env(actions), *states

    def _for_env(self, actions: th.Tensor) -> Any:
        rows, values = actions.reshape(actions.shape[0], -1), []
        for part in self._layout.parts:
            space = part.space
            own = rows[:, part.columns].reshape(-1, *space.shape)
            if isinstance(space, spaces.Box):
                low, high = th.tensor(space.low), th.tensor(space.high)
                own = own.to(th.promote_types(own.dtype, low.dtype))
                if self.policy.squash_output:
                    own = low + 0.5 * (own + 1) * (high - low)
                own = own.maximum(low).minimum(high)
            elif np.any(start := getattr(space, "start", 0)):
                own = own.long() + th.tensor(start).long()
            values.append(own.to(getattr(th, space.dtype.name)) if self._hybrid else own)
        return self._layout.nest(values)


def _lstm_step(features: th.Tensor, states: Any, starts: th.Tensor, lstm: nn.LSTM) -> tuple[th.Tensor, Any]:
    """One step of sb3-contrib's ``_process_sequence``, which branches on its data and so cannot be traced."""
    hiddens, cells = [], []
    for layer, (input_weight, hidden_weight, *biases) in enumerate(lstm.all_weights):
        input_bias, hidden_bias = biases or (None, None)
        gates = linear(features, input_weight, input_bias) + linear(states[0][layer], hidden_weight, hidden_bias)
        admit, keep, content, show = gates.chunk(4, dim=1)
        cells.append(keep.sigmoid() * states[1][layer] + admit.sigmoid() * content.tanh())
        features = show.sigmoid() * cells[-1].tanh()
        hiddens.append(features)
    return features, (th.stack(hiddens), th.stack(cells))
