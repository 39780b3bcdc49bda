"""SB3's algorithm, with our collection loop and our ``predict``."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv
from torch.nn.parameter import is_lazy

from sb3_trust.arguments import warn
from sb3_trust.collect.actions import env_actions
from sb3_trust.collect.actors import FastActor, PolicyActor, Situation
from sb3_trust.collect.aligner import Aligner, Step
from sb3_trust.collect.masks import MaskChecker
from sb3_trust.collect.runner import MlpRunner
from sb3_trust.compat.buffers import buffer_class
from sb3_trust.compat.callbacks import is_empty, may_watch
from sb3_trust.compat.kinds import kind_of
from sb3_trust.compat.stock import runs_stock_code
from sb3_trust.compat.switches import one_thread
from sb3_trust.compat.wrappers import passes_actions_on, transposed_images
from sb3_trust.defaults import is_small
from sb3_trust.distributed.world import World
from sb3_trust.finite import all_finite, require_finite
from sb3_trust.networks.mlp.view import recognize
from sb3_trust.rollout.buffers import Collected, compute_advantages
from sb3_trust.rollout.data import leaves, map_observations
from sb3_trust.scaling.exploration import RadiusSearch
from sb3_trust.vector.adapter import GymnasiumVecEnv, as_vec_env, innermost
from sb3_trust.vector.infos import ended_only, numbers

_RECHECK = 16
"""The rollouts between comparisons of the fast path with the policy's own output."""


class Collector(OnPolicyAlgorithm):
    fast_path: bool

    _last_obs: Any
    _runner: MlpRunner | None = None
    _world = World()
    _use_masking = True
    _last_lstm_states: Any = None
    _radius_search: RadiusSearch | None = None
    _collected: Collected | None = None
    _channels_last: list[str | None] | None = None
    """The images that the environment gives with channels last, by key. It is saved for ``export``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.env is not None:
            self._channels_last = transposed_images(self.env)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return OnPolicyAlgorithm._wrap_env(as_vec_env(env), verbose, monitor_wrapper)

    @functools.cached_property
    def _check_masks(self) -> MaskChecker:
        if not kind_of(self.policy_class).masked:
            raise ValueError("action_masks needs a Maskable policy, such as MaskableMlpPolicy.")
        return MaskChecker(self.action_space)

    def _current_runner(self) -> MlpRunner | None:
        """The fast path, if it was chosen for the policy as it is now."""
        runner = self._runner
        return runner if self.fast_path and runner and runner.mlp.structure.describes(self.policy) else None

    def _choose_runner(self, observations: Any) -> MlpRunner | None:
        """The fast path serves a policy that it recognises, and whose own ``forward`` agrees on an observation."""
        runner = self._current_runner() if runs_stock_code(self.policy) else None
        if runner is None and self.fast_path and (mlp := recognize(self.policy)):
            runner = MlpRunner(mlp)
        if runner is not None and next(runner.uses) % _RECHECK == 0:
            runner = runner if runner.mlp.agrees(map_observations(lambda array: array[:1], observations)) else None
        self._runner = runner
        return self._runner

    def _usable_runner(self, observations: Callable[[], Any]) -> MlpRunner | None:
        """Between rollouts, the choice is made again only if it is missing or stale. An earlier "no" stands."""
        if (runner := self._current_runner()) or (self._runner is None and "_runner" in vars(self)):
            return runner
        return self._choose_runner(observations())

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """The action for an observation or a batch of them, and the next state of a recurrent policy.

        In a Dict or Tuple action space, a batch of actions is a list of dicts or tuples, as a VecEnv takes it.

        :param action_masks: The legal actions, for a Maskable policy.
        """
        masks = None if action_masks is None else self._check_masks(action_masks, "in predict()")
        runner = self._current_runner()
        if runner and runner.mlp.structure.in_eval_mode():
            actions = runner.predict(observation, deterministic, masks)
            if actions is not None:
                return actions, state
        forgotten = state is None and episode_start is not None and not np.all(episode_start)
        if forgotten and masks is not None and kind_of(self.policy_class).recurrent:
            warn(
                "predict() got no `state` in the middle of an episode, so the policy has no memory. sb3-contrib's "
                "masked evaluation drops the state: use sb3_trust.evaluate_policy or sb3_trust.EvalCallback."
            )
        extra = {} if masks is None else {"action_masks": self._one_for_each(masks, observation)}
        result = self.policy.predict(observation, state, episode_start, deterministic, **extra)
        self._usable_runner(
            lambda: map_observations(lambda x: x.cpu().numpy(), self.policy.obs_to_tensor(observation)[0])
        )
        return result

    def _one_for_each(self, masks: np.ndarray, observation: Any) -> np.ndarray:
        """A single mask serves a whole batch."""
        count = len(leaves(self.policy.obs_to_tensor(observation)[0])[0])
        if len(masks) not in (1, count):
            raise ValueError(f"predict() got {len(masks)} action masks for {count} observations.")
        return masks if len(masks) == count else masks.repeat(count, axis=0)

    def _actor(self, buffer: Any, n_steps: int, watching: bool, whole: bool) -> PolicyActor:
        sums = {name: p.detach().sum() for name, p in self.policy.named_parameters() if not is_lazy(p)}
        for name, finite in zip(sums, th.stack(list(sums.values())).isfinite().tolist(), strict=True):
            if not finite:
                raise ValueError(f"The policy cannot act: its parameter {name} is not finite.")
        if (runner := self._choose_runner(self._last_obs)) is None:
            return PolicyActor(self.policy)
        stock = type(buffer) is buffer_class(self.policy)
        own_buffer = stock and "add" not in vars(buffer) and buffer.buffer_size == n_steps
        return FastActor(runner, self.n_envs, n_steps, watching, own_buffer, whole)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fill the buffer and compute its advantages. Returns False at once if a callback says stop.

        Callbacks read this function's variables, so it keeps the names and the order of events of SB3's.
        """
        assert self._last_obs is not None, "No previous observation was provided"
        self.policy.set_training_mode(False)
        self._collected = None
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()

        search, inner = self._radius_search, innermost(env)
        listening, watching = not is_empty(callback), may_watch(callback) or search is not None
        self._require_finite("observation", self._last_obs, 0)
        small = is_small(self.policy)
        with one_thread(small):
            actor = self._actor(rollout_buffer, n_rollout_steps, watching, whole=True)
        gymnasium = isinstance(inner, GymnasiumVecEnv)
        # SB3's own wrappers pass actions on untouched. A user's wrapper or callback gets SB3's list of them.
        to_env = env_actions(self.policy, joined=gymnasium and not watching and passes_actions_on(env))
        masked = kind_of(self.policy_class).masked and self._use_masking
        aligner = Aligner(n_rollout_steps, inner.resetting) if gymnasium and inner.lags else None
        stride, action_masks, truncations, cost_keys = env.num_envs * self._world.size, None, {}, self._cost_keys()
        costs = np.zeros((n_rollout_steps, env.num_envs, len(cost_keys)))

        for n_steps in range(n_rollout_steps):
            if watching and not actor.is_current(self.policy):
                actor = self._actor(rollout_buffer, n_rollout_steps, watching, whole=False)
            if aligner is None:
                step = self._take_step(env, actor, to_env, masked, n_steps)
            else:
                while aligner.ready <= n_steps:
                    self._feed(aligner, inner, Step(*self._take_step(env, actor, to_env, masked, aligner.time)))
                step = _shown(aligner.row(n_steps), n_steps, actor, to_env) if watching else aligner.row(n_steps)
            now, obs_tensor, actions, values, log_probs, lstm_states, clipped_actions, outcome = step
            new_obs, rewards, dones, infos = outcome
            self.num_timesteps += stride
            if listening:
                action_masks, infos = now.masks, list(infos) if gymnasium and watching else infos
                callback.update_locals(locals())
                if not actor.on_step(callback):
                    return False
                if watching and aligner is None and self._last_obs is not now.observations:
                    now = now._replace(observations=self._last_obs)

            if (watching or aligner is None) and not (all_finite(rewards) and all_finite(new_obs)):
                self._require_finite("reward", rewards, n_steps)
                self._require_finite("observation", new_obs, n_steps + 1)
            if cost_keys:
                costs[n_steps] = self._read_costs(infos, cost_keys, n_steps)
            if aligner is None:
                if gymnasium:
                    self._update_info_buffer(*ended_only(infos, dones))
                else:
                    self._update_info_buffer(infos, dones)
                if search and not search.done:
                    search.observe(now.observations, actions, rewards, new_obs, dones)
            # An episode that only ran out of time is credited with the value of where it stopped.
            if (ended := dones.nonzero()[0].tolist()) and (finals := _final_observations(infos, ended)):
                envs, terminal_obs = list(finals), self._final_tensors(finals, n_steps)
                terminal_value = actor.values(terminal_obs, [False] * len(envs), lstm_states, envs).flatten()
                rewards = np.asarray(rewards, np.result_type(np.asarray(rewards), np.float32))  # Integers would round.
                truncations.update({(n_steps, idx): (rewards[idx], last) for idx, last in finals.items()})
                rewards[envs] += (self.gamma * terminal_value.cpu().double().numpy()).astype(rewards.dtype)
            idx, done = env.num_envs - 1, dones[-1]  # Where SB3's loop over the environments leaves them.
            actor.store(rollout_buffer, now, actions, rewards, values, log_probs)
            if aligner is None:
                self._last_obs, self._last_episode_starts = new_obs, dones
                if lstm_states is not None:
                    self._last_lstm_states = lstm_states

        n_steps, actions = n_rollout_steps, actions.reshape(-1, 1) if actions.ndim == 1 else actions
        if not actor.is_current(self.policy):
            actor = PolicyActor(self.policy)
        with one_thread(small):
            actor.finish(rollout_buffer)
            values = actor.values(actor.tensors(new_obs), dones, lstm_states)
        compute_advantages(rollout_buffer, values, dones)
        self._collected = Collected.of(
            rollout_buffer, new_obs, dones, truncations, dict(zip(cost_keys, costs.T, strict=True))
        )._replace(acted=actor.acted)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _take_step(self, env: VecEnv, actor: PolicyActor, to_env: Callable[..., Any], masked: bool, time: int) -> Any:
        """Ask the policy, and step the environments. Returns a ``Step``'s fields, since a plain tuple is quicker."""
        search = self._radius_search
        searching = search is not None and not search.done
        if search and searching:
            search.draw()
        if self.use_sde and (searching or (self.sde_sample_freq > 0 and time % self.sde_sample_freq == 0)):
            self.policy.reset_noise(env.num_envs)
        masks = self._check_masks.read(env, f"at step {time} of the rollout") if masked else None
        now = Situation(self._last_obs, self._last_episode_starts, self._last_lstm_states, masks)
        tensors, actions, values, log_probs, lstm_states = actor.step(now)
        if log_probs is not None:
            self._require_finite("log-probability from the policy", log_probs.cpu().numpy(), time)
        clipped = to_env(actions)
        return now, tensors, actions, values, log_probs, lstm_states, clipped, env.step(clipped)

    def _feed(self, aligner: Aligner, env: GymnasiumVecEnv, step: Step) -> None:
        """Take in a step of environments that lag. Some run ahead of the rows, and ``_last_obs`` stays with them."""
        (new_obs, rewards, dones, infos), idle = step.outcome, aligner.resetting
        self._require_finite("reward", rewards, aligner.time)
        self._require_finite("observation", new_obs, aligner.time + 1)
        self._update_info_buffer(*ended_only(infos, dones))
        if (search := self._radius_search) and not search.done and not idle.all():
            seen = step.now.observations, step.actions, rewards, new_obs, dones | env.resetting
            search.observe(*(map_observations(lambda array: array[~idle], each) for each in seen))
        aligner.add(step, env.resetting)
        self._last_obs, self._last_episode_starts = new_obs, dones
        if step.lstm_states is not None:
            self._last_lstm_states = step.lstm_states

    def _final_tensors(self, finals: dict[int, Any], step: int) -> Any:
        """The final observations of some environments, as one batch for the policy."""
        space: Any = self.policy.observation_space
        lasts = list(finals.values())
        if isinstance(lasts[0], dict):
            batch: Any = {key: _stacked([last[key] for last in lasts], space[key]) for key in space}
        else:
            batch = _stacked(lasts, space)
        if not all_finite(batch):
            for env, last in finals.items():
                self._require_finite("terminal observation", last, step, env)
        return self.policy.obs_to_tensor(batch)[0]

    def _cost_keys(self) -> list[str]:
        """The keys of ``info`` that hold costs."""
        return []

    def _read_costs(self, infos: Any, keys: list[str], step: int) -> np.ndarray:
        """A row for each environment."""
        costs = np.array([numbers(infos, key) for key in keys]).T
        if not all_finite(costs):
            env, column = np.argwhere(~np.isfinite(costs))[0].tolist()
            self._last_obs, info, key = None, infos[env], keys[column]
            found = f"is {info[key]!r}" if key in info else f"is missing (info has {sorted(map(str, info))})"
            raise ValueError(
                f"`cost_limit` needs a finite number in info[{key!r}] at every step, but it {found} at step "
                f"{step} of the rollout, in environment {env}. The weights and the optimizer are unchanged."
            )
        return costs

    def _require_finite(self, name: str, values: Any, step: int, env: int | None = None) -> None:
        if all_finite(values):
            return
        self._last_obs = None  # So that the next learn() resets the environments.
        if (wrapper := self.get_vec_normalize_env()) is not None and name in ("observation", "reward"):
            # VecNormalize has spread the value to every environment: name the one that it came from.
            require_finite(name, wrapper.old_obs if name == "observation" else wrapper.old_reward, step)
        require_finite(name, values, step, env)


def _shown(step: Step, row: int, actor: PolicyActor, to_env: Callable[..., Any]) -> Step:
    """A row from the aligner, with all that a callback may look at."""
    actor.note(row, step.values, step.log_probs)
    return step._replace(obs_tensor=actor.tensors(step.now.observations), clipped_actions=to_env(step.actions))


def _final_observations(infos: Any, ended: list[int]) -> dict[int, Any]:
    """Of those of these environments whose episodes were truncated."""
    finals = {env: infos[env].get("terminal_observation") for env in ended if infos[env].get("TimeLimit.truncated")}
    return {env: last for env, last in finals.items() if last is not None}


def _stacked(observations: list[Any], space: Any) -> np.ndarray:
    """SB3 takes a final observation with or without the axis of a batch."""
    array = np.array(observations)
    return array[:, 0] if array.ndim == len(space.shape) + 2 and array.shape[1] == 1 else array
