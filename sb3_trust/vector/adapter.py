"""Stepping a Gymnasium vector environment as SB3 steps a VecEnv, in each of its autoreset modes."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_trust.arguments import warn
from sb3_trust.finite import all_finite
from sb3_trust.hybrid.layout import NESTED
from sb3_trust.vector.access import VectorAccess
from sb3_trust.vector.infos import BatchedInfos

NEXT_STEP, SAME_STEP, DISABLED = _MODES = ("NextStep", "SameStep", "Disabled")


class GymnasiumVecEnv(VectorAccess):
    """A ``gymnasium.vector.VectorEnv`` as a VecEnv, for SB3's wrappers and tools. The algorithms apply it themselves.

    Some environments spend a step on each reset, and cannot be reset singly. Those *lag*: an episode's last step is
    reported without ``done``, and the reset step follows with ``done``, no reward, and its action ignored. So a
    wrapper or a recurrent policy begins each episode on its true first observation. Our collector joins the two steps.
    """

    def __init__(self, env: gym.vector.VectorEnv) -> None:
        super().__init__(env)
        self._declared = self._declared_mode()
        self._mode = self._declared or NEXT_STEP
        # Where a reset on request is known to be the same as the automatic one, no step need be spent on it.
        plain = type(env) is gym.vector.SyncVectorEnv or (type(env) is gym.vector.AsyncVectorEnv and env.shared_memory)
        if self._mode == NEXT_STEP and plain and hasattr(env, "autoreset_mode"):
            self._mode = DISABLED
        self._recorded = any(is_wrapped(inner, Monitor) for inner in getattr(self._base, "envs", ()) if self._has_inner)
        # Gymnasium's vector wrapper loses the statistics of all environments when one of them is reset.
        recorders = (isinstance(layer, gym.wrappers.vector.RecordEpisodeStatistics) for layer in self._layers)
        self._miscounted = self._mode == DISABLED and any(recorders)
        self._start_time = time.time()
        self._begin()

    def _declared_mode(self) -> str | None:
        mode = self.vector_env.metadata.get("autoreset_mode")
        if self.vector_env.metadata is self._base.metadata:  # All of ale-py's instances write into one such dict.
            mode = getattr(self._base, "autoreset_mode", mode)
        mode = getattr(mode, "value", mode)
        if mode is not None and mode not in _MODES:
            raise ValueError(f"`autoreset_mode` must be a gymnasium.vector.AutoresetMode, not {mode!r}.")
        return mode

    @property
    def lags(self) -> bool:
        return self._mode == NEXT_STEP

    def _begin(self) -> None:
        self.resetting = np.zeros(self.num_envs, bool)
        """The environments whose next step is their reset."""
        self._held: dict[int, dict[str, Any]] = {}
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)

    def reset(self) -> Any:
        observations, info = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self._begin()
        observations = _copied(self.observation_space, observations, self.num_envs)
        self.reset_infos = list(BatchedInfos(info, self.num_envs))
        return observations

    def step_async(self, actions: Any) -> None:
        """Dict and Tuple actions come as SB3's list, or already joined as Gymnasium takes them."""
        if isinstance(self.action_space, NESTED):
            if not isinstance(actions, dict | tuple):
                empty: Any = create_empty_array(self.action_space, self.num_envs)
                actions = concatenate(self.action_space, actions, empty)
        else:
            actions = np.asarray(actions, self.action_space.dtype)
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.vector_env.step(self._actions)
        observations = _copied(self.observation_space, observations, self.num_envs)
        infos: Any = BatchedInfos(info, self.num_envs)
        rewards, terminated = np.asarray(rewards).astype(float), np.asarray(terminated)
        if rewards.shape != (self.num_envs,):
            raise ValueError(f"The environment's rewards must have shape ({self.num_envs},), not {rewards.shape}.")
        rewards[self.resetting], dones = 0, np.logical_or(terminated, np.asarray(truncated))
        self._returns += rewards
        self._lengths += ~self.resetting
        ends = self._ends(observations, terminated, dones, infos) if np.count_nonzero(dones) else {}
        if self._mode == NEXT_STEP:
            ends, self._held, dones, self.resetting = self._held, ends, self.resetting, dones
        elif self._mode == DISABLED and ends:
            self._reset_some(observations, dones)
        infos.made.update(ends)
        return observations, rewards.astype(np.float32), dones.copy(), infos

    def _ends(self, observations: Any, terminated: np.ndarray, dones: np.ndarray, infos: Any) -> dict[int, Any]:
        """SB3's info for each environment whose episode has just ended."""
        if np.count_nonzero(dones & self.resetting):
            raise ValueError(
                f"Environment {np.argmax(dones & self.resetting)} ended an episode on the step that should have reset "
                "it. If it does not reset on the step after an episode's last, set its metadata['autoreset_mode']."
            )
        envs, seconds, ends = dones.nonzero()[0], round(time.time() - self._start_time, 6), {}
        columns = (array[envs].tolist() for array in (terminated, self._returns, self._lengths))
        for env, is_over, total, length in zip(envs.tolist(), *columns, strict=True):
            own = infos[env]
            final = own.pop("final_obs", own.pop("final_observation", None))
            if final is not None and self._declared is None:
                self._mode = SAME_STEP
            if self._mode != SAME_STEP:
                final = _row(observations, env)
            elif final is not None:
                final = _copied(self.observation_space, final)
            elif not is_over:
                raise ValueError(
                    f"Environment {env} was truncated and reset in the same step, but its info has no 'final_obs'. "
                    "The value of where the episode stopped cannot be estimated without it."
                )
            own |= own.pop("final_info", None) or {}
            episode = own.pop("episode", None)
            # The environment's own statistics may hold unscaled rewards, or whole games of several lives.
            if isinstance(episode, dict) and episode.keys() >= {"r", "l"} and not self._miscounted:
                self._recorded = True
            else:
                episode = None if self._recorded else {"r": total, "l": length, "t": seconds}
            ends[env] = end = own | {"TimeLimit.truncated": not is_over}
            if final is not None:
                end["terminal_observation"] = final
            if episode is not None:
                end["episode"] = episode
        self._returns[envs], self._lengths[envs] = 0, 0
        if self.lags and not all_finite(observations):  # A simulation that blew up has ended, and is still shown once.
            for array in _arrays(observations):
                array[terminated != 0] = np.nan_to_num(array[terminated != 0], posinf=0, neginf=0)
        return ends

    def _reset_some(self, observations: Any, dones: np.ndarray) -> None:
        first, _ = self.vector_env.reset(options={"reset_mask": dones.copy()})
        first = {key: first[key] for key in observations} if isinstance(observations, dict) else first
        for old, new in zip(_arrays(observations), _arrays(first), strict=True):
            new = np.asarray(new, old.dtype)
            whole = len(new) == len(old)  # Some return only the rows that were reset.
            if whole and not self._has_inner and not np.array_equal(new[~dones], old[~dones]):
                warn(
                    "reset(options={'reset_mask': ...}) changed the observations of environments outside the mask. "
                    "With autoreset disabled, an environment must reset only those in the mask."
                )
            old[dones] = new[dones] if whole else new


def as_vec_env(env: Any) -> Any:
    """A Gymnasium vector environment as a VecEnv, and anything else as it is."""
    return GymnasiumVecEnv(env) if isinstance(env, gym.vector.VectorEnv) else env


def innermost(env: Any) -> Any:
    """``env.unwrapped``, also where the innermost is no subclass of VecEnv."""
    return innermost(env.venv) if isinstance(env, VecEnvWrapper) else env


def _copied(space: Any, observations: Any, *count: int) -> Any:
    """In the space's own types, as DummyVecEnv gives them. The environment may write into its arrays again."""
    if isinstance(space, spaces.Dict):
        return {key: _copied(part, observations[key], *count) for key, part in space.items()}
    array = np.asarray(observations).astype(space.dtype, order="C")
    if array.shape != (*count, *space.shape):
        raise ValueError(
            f"The environment's observations must have shape {(*count, *space.shape)}, not {array.shape}. "
            "Every call must answer for all of its environments, so leave any `batch_size` at its default."
        )
    return array if array.ndim else array[()]


def _arrays(observations: Any) -> list[Any]:
    return list(observations.values()) if isinstance(observations, dict) else [observations]


def _row(observations: Any, env: int) -> Any:
    if isinstance(observations, dict):
        return {key: array[env].copy() for key, array in observations.items()}
    return observations[env].copy()
