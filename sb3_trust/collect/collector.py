"""SB3's algorithm, with our collection loop and our ``predict``."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch.nn.parameter import is_lazy

from sb3_trust.collect.actions import MaskChecker, env_actions
from sb3_trust.collect.actors import FastActor, PolicyActor, Situation
from sb3_trust.collect.runner import MlpRunner
from sb3_trust.compat.callbacks import is_empty, may_watch
from sb3_trust.compat.kinds import kind_of
from sb3_trust.compat.stock import runs_stock_code
from sb3_trust.compat.switches import one_thread
from sb3_trust.defaults import is_small
from sb3_trust.distributed.world import World
from sb3_trust.finite import all_finite, require_finite
from sb3_trust.networks.mlp.view import recognize
from sb3_trust.rollout.buffers import Collected
from sb3_trust.rollout.data import map_observations
from sb3_trust.scaling.exploration import RadiusSearch


class Collector(OnPolicyAlgorithm):
    fast_path: bool

    _last_obs: Any
    _runner: MlpRunner | None = None
    _world = World()
    _use_masking = True
    _last_lstm_states: Any = None
    _radius_search: RadiusSearch | None = None
    _collected: Collected | None = None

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
        agrees = runner is not None and runner.mlp.agrees(map_observations(lambda array: array[:1], observations))
        self._runner = runner if agrees else None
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
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The action for an observation or a batch of them, and the next state of a recurrent policy.

        :param action_masks: The legal actions, for a Maskable policy.
        """
        masks = None if action_masks is None else self._check_masks(action_masks, "in predict()")
        runner = self._current_runner()
        if runner and runner.mlp.structure.in_eval_mode():
            actions = runner.predict(observation, deterministic, masks)
            if actions is not None:
                return actions, state
        extra = {} if masks is None else {"action_masks": masks}
        result = self.policy.predict(observation, state, episode_start, deterministic, **extra)
        self._usable_runner(
            lambda: map_observations(lambda x: x.cpu().numpy(), self.policy.obs_to_tensor(observation)[0])
        )
        return result

    def _actor(self, buffer: Any, n_steps: int, watching: bool, whole: bool) -> PolicyActor:
        for name, parameter in self.policy.named_parameters():
            if not is_lazy(parameter) and not math.isfinite(parameter.detach().abs().sum()):
                raise ValueError(f"The policy cannot act: its parameter {name} is not finite.")
        if (runner := self._choose_runner(self._last_obs)) is None:
            return PolicyActor(self.policy)
        stock = type(buffer) is kind_of(self.policy_class).buffer_class(self.observation_space)
        own_buffer = stock and "add" not in vars(buffer) and buffer.buffer_size == n_steps
        return FastActor(runner, self.n_envs, watching, own_buffer, whole)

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

        search, masked = self._radius_search, kind_of(self.policy_class).masked and self._use_masking
        listening, watching = not is_empty(callback), may_watch(callback) or search is not None
        self._require_finite("observation", self._last_obs, 0)
        actor, to_env = self._actor(rollout_buffer, n_rollout_steps, watching, whole=True), env_actions(self.policy)
        stride, action_masks, truncations = env.num_envs * self._world.size, None, {}
        cost_keys = self._cost_keys()
        costs = np.zeros((n_rollout_steps, env.num_envs, len(cost_keys)))

        for n_steps in range(n_rollout_steps):
            searching = search is not None and not search.done
            if search and searching:
                search.draw()
            if self.use_sde and (searching or (self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0)):
                self.policy.reset_noise(env.num_envs)
            if masked:
                where = f"at step {n_steps} of the rollout"
                action_masks = self._check_masks(env.env_method("action_masks"), where, env.num_envs)
            if watching and not actor.is_current(self.policy):
                actor = self._actor(rollout_buffer, n_rollout_steps, watching, whole=False)
            now = Situation(self._last_obs, self._last_episode_starts, self._last_lstm_states, action_masks)
            obs_tensor, actions, values, log_probs, lstm_states = actor.step(now)
            if log_probs is not None:
                self._require_finite("log-probability from the policy", log_probs.cpu().numpy(), n_steps)
            clipped_actions = to_env(actions)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += stride
            if listening:
                callback.update_locals(locals())
                if not actor.on_step(callback, now):
                    return False
                if watching and self._last_obs is not now.observations:
                    now = now._replace(observations=self._last_obs)

            if not (all_finite(rewards) and all_finite(new_obs)):
                self._require_finite("reward", rewards, n_steps)
                self._require_finite("observation", new_obs, n_steps + 1)
            if cost_keys:
                costs[n_steps] = self._read_costs(infos, cost_keys, n_steps)
            self._update_info_buffer(infos, dones)
            if search and searching:
                search.observe(now.observations, clipped_actions, rewards, new_obs, dones)
            # An episode that only ran out of time is credited with the value of where it stopped.
            for idx in dones.nonzero()[0].tolist():
                last = infos[idx].get("terminal_observation")
                if last is not None and infos[idx].get("TimeLimit.truncated", False):
                    self._require_finite("terminal observation", last, n_steps, idx)
                    terminal_obs = self.policy.obs_to_tensor(last)[0]
                    terminal_value = actor.values(terminal_obs, [False], lstm_states, slice(idx, idx + 1))[0]
                    truncations[n_steps, idx] = rewards[idx], last
                    rewards[idx] += self.gamma * terminal_value.item()
            idx, done = env.num_envs - 1, dones[-1]  # Where SB3's loop over the environments leaves them.
            actor.store(rollout_buffer, now, actions, rewards, values, log_probs)
            self._last_obs, self._last_episode_starts = new_obs, dones
            if lstm_states is not None:
                self._last_lstm_states = lstm_states

        n_steps, actions = n_rollout_steps, actions.reshape(-1, 1) if actions.ndim == 1 else actions
        if not actor.is_current(self.policy):
            actor = PolicyActor(self.policy)
        with one_thread(is_small(self.policy)):
            actor.finish(rollout_buffer, now)
            values = actor.values(actor.tensors(new_obs), dones, lstm_states)
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        self._collected = Collected.of(
            rollout_buffer, new_obs, dones, truncations, dict(zip(cost_keys, costs.T, strict=True))
        )
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _cost_keys(self) -> list[str]:
        """The keys of ``info`` that hold costs."""
        return []

    def _read_costs(self, infos: Any, keys: list[str], step: int) -> list[list[float]]:
        costs: list[list[float]] = [[] for _ in infos]
        for env, info in enumerate(infos):
            for key in keys:
                try:
                    costs[env].append(float(np.asarray(info[key]).item()))
                except (KeyError, TypeError, ValueError):
                    costs[env].append(math.nan)
                if not math.isfinite(costs[env][-1]):
                    self._last_obs = None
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
