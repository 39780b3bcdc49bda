"""SB3's ways of reaching into the environments of a VecEnv, for a Gymnasium vector environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices


class VectorAccess(VecEnv):
    """A name is looked up on the vector environment and its wrappers, and then on the environments inside, if any."""

    def __init__(self, env: Any) -> None:
        self.vector_env, self._layers = env, [env]
        while self._layers[-1] is not env.unwrapped and hasattr(self._layers[-1], "env"):
            self._layers.append(self._layers[-1].env)
        self._base = self._layers[-1]
        self._has_inner = isinstance(self._base, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
        self._found_inside: set[str] = set()
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def _owner(self, name: str) -> Any:
        """The layer that has the attribute, or None if the environments inside have it."""
        if not (self._has_inner and hasattr(gym.Wrapper, name)):
            for layer in self._layers:
                if hasattr(layer, name):
                    return layer
        # Ask first: a missing attribute would end the workers of an AsyncVectorEnv.
        if name in self._found_inside or (self._has_inner and all(self._base.call("has_wrapper_attr", name))):
            self._found_inside.add(name)
            return None
        raise AttributeError(f"{self.vector_env} has no attribute {name!r}.")

    def has_attr(self, attr_name: str) -> bool:
        try:
            self._owner(attr_name)
        except AttributeError:
            return False
        return True

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if (owner := self._owner(attr_name)) is not None:
            return [getattr(owner, attr_name) for _ in self._get_indices(indices)]
        values = self._base.call("get_wrapper_attr", attr_name)
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        owner = self._owner(attr_name) if self.has_attr(attr_name) else None if self._has_inner else self._base
        if owner is None:
            self.env_method("set_wrapper_attr", attr_name, value, indices=indices)
        else:
            self._require_all(attr_name, indices)
            setattr(owner, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> Any:
        """A method of the vector environment itself is called once. An array with a row for each is returned whole."""
        owner = self._owner(method_name)
        if owner is None and isinstance(self._base, gym.vector.SyncVectorEnv):
            envs = (self._base.envs[index] for index in self._get_indices(indices))
            return [env.get_wrapper_attr(method_name)(*args, **kwargs) for env in envs]
        self._require_all(method_name, indices)
        if owner is None:
            return list(self._base.call(method_name, *args, **kwargs))
        result = getattr(owner, method_name)(*args, **kwargs)
        return result if isinstance(result, np.ndarray | list) and len(result) == self.num_envs else [result]

    def _require_all(self, name: str, indices: VecEnvIndices) -> None:
        if indices is not None and list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError(f"{self.vector_env} reaches {name!r} in all of its environments or none: omit `indices`.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """True for Monitor, whose statistics of episodes are always in the infos."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self.vector_env.render())

    def close(self) -> None:
        self.vector_env.close()
