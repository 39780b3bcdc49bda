"""From SB3's buffers to a rollout."""

from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_trust.compat.stock import is_stock
from sb3_trust.finite import require_finite
from sb3_trust.rollout.data import Rollout, map_observations
from sb3_trust.rollout.sequences import Sequences
from sb3_trust.rollout.sums import discounted_sums

_COLUMNS = ("advantages", "returns", "values")
_FIELDS = ("observations", "actions", "action_masks", *_COLUMNS)


class Collected(NamedTuple):
    """What the collector knew of a rollout, and the buffer does not keep. Arrays are (step, environment)."""

    rewards: np.ndarray
    """Before a truncated episode was credited with the value of where it stopped."""
    dones: np.ndarray
    truncated: np.ndarray
    final_observations: list[Any]
    """Where each truncated episode stopped, in the order of ``truncated.nonzero()``."""
    next_observations: Any
    """What each environment showed after the last step."""
    costs: dict[str, np.ndarray]
    advantages: np.ndarray
    """As GAE gave them, before any callback saw them."""
    returns: np.ndarray
    acted: Any = None
    """The extractor's features at each step, where they were kept."""

    @classmethod
    def of(
        cls, buffer: Any, observations: Any, dones: np.ndarray, truncations: dict[Any, Any], costs: dict[str, Any]
    ) -> Collected:
        """``truncations`` has the reward and final observation of each (step, environment) that ran out of time."""
        rewards, truncated = buffer.rewards.copy(), np.zeros(buffer.rewards.shape, bool)
        for place, (reward, _) in truncations.items():
            rewards[place], truncated[place] = reward, True
        return cls(
            rewards,
            np.vstack([buffer.episode_starts[1:], dones]) != 0,
            truncated,
            [final for _, final in truncations.values()],
            map_observations(np.copy, observations),
            {key: values.T for key, values in costs.items()},
            buffer.advantages.copy(),
            buffer.returns.copy(),
        )

    def describes(self, buffer: Any) -> bool:
        """Whether the buffer's advantages and returns are still those that GAE made of these rewards."""
        return (
            keeps_order(buffer)
            and is_stock(buffer, "compute_returns_and_advantage")
            and all(
                np.array_equal(by_step(buffer, getattr(buffer, name)).ravel(), getattr(self, name).ravel())
                for name in ("advantages", "returns")
            )
        )


def by_step(buffer: Any, array: np.ndarray) -> np.ndarray:
    """One of the buffer's arrays, with axes (step, environment) first. A call to ``get`` leaves them flattened."""
    if not buffer.generator_ready:
        return array
    return array.reshape(buffer.n_envs, buffer.buffer_size, *array.shape[1:]).swapaxes(0, 1)


def compute_advantages(buffer: Any, last_values: th.Tensor, dones: np.ndarray) -> None:
    """The buffer's own GAE. SB3's loop over the steps takes a tenth of a run, so its sum is taken on whole arrays."""
    if not is_stock(buffer, "compute_returns_and_advantage") or buffer.generator_ready or buffer.n_envs > 64:
        return buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)
    discounts = buffer.gamma * (1 - np.vstack([buffer.episode_starts[1:], dones]).astype(np.float64))
    following = np.vstack([buffer.values[1:], last_values.cpu().numpy().ravel()])
    errors = buffer.rewards + discounts * following - buffer.values
    buffer.advantages[:] = discounted_sums(errors, buffer.gae_lambda * discounts)
    buffer.returns = buffer.advantages + buffer.values


def as_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])


def episode_starts(buffer: Any) -> np.ndarray:
    """As (step, environment). Only a recurrent buffer's ``get`` flattens these."""
    starts = buffer.episode_starts != 0
    return by_step(buffer, starts)[..., 0] if buffer.generator_ready and hasattr(buffer, "hidden_states_pi") else starts


def write(buffer: Any, advantages: th.Tensor, returns: th.Tensor) -> None:
    for name, column in zip(("advantages", "returns"), th.stack([advantages, returns]).cpu().numpy(), strict=True):
        target = by_step(buffer, getattr(buffer, name))
        target[...] = column.reshape(target.shape)


def keeps_order(buffer: Any) -> bool:
    """Whether its samples are its arrays. Otherwise only its own ``get`` knows them, and that shuffles."""
    return is_stock(buffer, "get", "_get_samples")


def check_buffer(buffer: Any) -> None:
    """Raise a ValueError at the first value that is not finite, looking at causes before their effects."""
    require_finite("observation", map_observations(lambda array: by_step(buffer, array), buffer.observations))
    require_finite("reward", buffer.rewards)
    for name in ("action", "value", "advantage", "return"):
        require_finite(name, by_step(buffer, getattr(buffer, f"{name}s")))


def read(buffer: Any, device: th.device) -> Rollout:
    """A full buffer, as it is now."""
    recurrent = hasattr(buffer, "hidden_states_pi")
    if keeps_order(buffer):
        fields = {
            name: map_observations(lambda array: as_rows(by_step(buffer, array)), getattr(buffer, name))
            for name in _FIELDS
            if hasattr(buffer, name)
        }
    elif recurrent:
        raise ValueError("A recurrent policy's rollout_buffer_class cannot override get() or _get_samples().")
    else:
        given = next(buffer.get(None))._asdict()
        given["values"] = given["old_values"]
        fields = {name: map_observations(lambda x: x.cpu().numpy(), given[name]) for name in _FIELDS if name in given}

    actions = th.as_tensor(fields["actions"], device=device)
    masks = th.as_tensor(fields["action_masks"], device=device) if "action_masks" in fields else None
    columns = {name: th.as_tensor(fields[name], dtype=th.float32, device=device).flatten() for name in _COLUMNS}
    if not recurrent:
        return Rollout(fields["observations"], actions, masks, columns)

    def stored(name: str) -> np.ndarray:
        array = getattr(buffer, name)
        return by_step(buffer, array).swapaxes(1, 2) if buffer.generator_ready else array

    starts = episode_starts(buffer).ravel()
    states = {net: (stored(f"hidden_states_{net}"), stored(f"cell_states_{net}")) for net in ("pi", "vf")}
    return Sequences(fields["observations"], actions, masks, columns, buffer.n_envs, starts, states)
