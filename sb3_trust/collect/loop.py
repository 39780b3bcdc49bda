"""The collection loop. It keeps the order of events, and the local names, of SB3's."""

import math
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch.nn.parameter import is_lazy

from sb3_trust.collect.agents import Agent, FastAgent, RecurrentAgent, StockAgent
from sb3_trust.collect.callbacks import is_empty, may_watch
from sb3_trust.finite import all_finite, require_finite
from sb3_trust.policy.actions import env_actions
from sb3_trust.policy.kinds import MASKED, RECURRENT, kind_of
from sb3_trust.stock import runs_stock_code


def collect(model: Any, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
    """Fill the buffer and compute its advantages. Returns False at once if a callback says stop."""
    assert model._last_obs is not None, "No previous observation was provided"
    kind = kind_of(model.policy_class)
    check_masks = model._check_masks if kind is MASKED and model._use_masking else None
    model.policy.set_training_mode(False)
    rollout_buffer.reset()
    if model.use_sde:
        model.policy.reset_noise(env.num_envs)
    callback.on_rollout_start()

    agent, to_env = _agent(model), env_actions(model.policy)
    own_buffer = type(rollout_buffer) is kind.buffer_class(model.observation_space)
    own_buffer = own_buffer and "add" not in vars(rollout_buffer) and rollout_buffer.buffer_size == n_rollout_steps
    # With nobody to see them, values and log-probabilities wait for one batch at the end.
    lean = agent if isinstance(agent, StockAgent) and own_buffer and not may_watch(callback) else None
    stride, discrete = env.num_envs * model._world.size, isinstance(model.action_space, spaces.Discrete)
    action_masks, listening = None, not is_empty(callback)

    for n_steps in range(n_rollout_steps):
        if model.use_sde and model.sde_sample_freq > 0 and n_steps % model.sde_sample_freq == 0:
            model.policy.reset_noise(env.num_envs)
        if not all_finite(model._last_obs):
            _fail(model, "observation", model._last_obs, n_steps)
        if check_masks:
            where = f"at step {n_steps} of the rollout"
            action_masks = check_masks(env.env_method("action_masks"), where, env.num_envs)
        if lean:
            actions = lean.act(action_masks)
        else:
            agent = agent if agent.is_current() else _agent(model)
            obs_tensor = obs_as_tensor(model._last_obs, model.device)
            actions, values, log_probs = agent.step(obs_tensor, action_masks)
            lstm_states = getattr(agent, "states", None)
            if not all_finite(log_probs.cpu().numpy()):
                _fail(model, "log-probability from the policy", log_probs.cpu().numpy(), n_steps)
        clipped_actions = to_env(actions)

        new_obs, rewards, dones, infos = env.step(clipped_actions)
        model.num_timesteps += stride
        if listening:
            callback.update_locals(locals())
            if not callback.on_step():
                return False

        if not all_finite(rewards):
            _fail(model, "reward", rewards, n_steps)
        model._update_info_buffer(infos, dones)
        if any(dones.tolist()):
            _bootstrap(model, agent, rewards, dones, infos, n_steps)
        if lean or (own_buffer and isinstance(agent, FastAgent)):
            _store(rollout_buffer, model._last_obs, actions, rewards, model._last_episode_starts, action_masks)
            if not lean:
                rollout_buffer.values[n_steps], rollout_buffer.log_probs[n_steps] = values.numpy().T, log_probs.numpy()
        else:
            actions = actions.reshape(-1, 1) if discrete else actions
            extras = agent.advance() | ({"action_masks": action_masks} if check_masks else {})
            rollout_buffer.add(
                model._last_obs, actions, rewards, model._last_episode_starts, values, log_probs, **extras
            )
        model._last_obs, model._last_episode_starts = new_obs, dones

    n_steps = n_rollout_steps
    if discrete:
        actions = actions.reshape(-1, 1)  # As SB3 leaves it for on_rollout_end.
    if not all_finite(model._last_obs):
        _fail(model, "observation", model._last_obs, n_steps)
    if not (lean or agent.is_current()):
        agent = _agent(model)
    if isinstance(agent, StockAgent) and own_buffer:
        agent.complete(rollout_buffer, stored=not lean)
    values = agent.last_values()
    rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
    callback.update_locals(locals())
    callback.on_rollout_end()
    return True


def _agent(model: Any) -> Agent:
    for name, parameter in model.policy.named_parameters():
        if not is_lazy(parameter) and not math.isfinite(parameter.detach().abs().sum()):
            raise ValueError(f"The policy cannot act: its parameter {name} is not finite.")
    if runner := model._fast_runner():
        return FastAgent(model, runner)
    if model.fast_path and runs_stock_code(model.policy):
        return StockAgent(model)
    return RecurrentAgent(model) if kind_of(model.policy_class) is RECURRENT else Agent(model)


def _bootstrap(model: Any, agent: Agent, rewards: np.ndarray, dones: np.ndarray, infos: Any, step: int) -> None:
    """An episode that only ran out of time is credited with the value of where it stopped."""
    for index in dones.nonzero()[0].tolist():
        observation = infos[index].get("terminal_observation")
        if observation is not None and infos[index].get("TimeLimit.truncated", False):
            if not all_finite(observation):
                _fail(model, "terminal observation", observation, step, index)
            rewards[index] += model.gamma * agent.terminal_value(observation, index)


def _store(buffer: Any, obs: Any, actions: np.ndarray, rewards: np.ndarray, starts: np.ndarray, masks: Any) -> None:
    """What a stock buffer's ``add`` does, less the value and the log-probability."""
    step = buffer.pos
    if isinstance(obs, dict):
        for key, array in buffer.observations.items():
            array[step] = obs[key].reshape(array.shape[1:])
    else:
        buffer.observations[step] = obs if obs.ndim > 1 else obs[:, None]
    buffer.actions[step] = actions if actions.ndim == 2 else actions.reshape(len(actions), -1)
    buffer.rewards[step] = rewards
    buffer.episode_starts[step] = starts
    if masks is not None:
        buffer.action_masks[step] = masks
    buffer.pos, buffer.full = step + 1, step + 1 == buffer.buffer_size


def _fail(model: Any, name: str, values: Any, step: int, env: int | None = None) -> NoReturn:
    model._last_obs = None  # So that the next learn() resets the environments.
    if (wrapper := model.get_vec_normalize_env()) is not None and name in ("observation", "reward"):
        # VecNormalize has spread the value to every environment: name the one that it came from.
        require_finite(name, wrapper.old_obs if name == "observation" else wrapper.old_reward, step)
    require_finite(name, values, step, env)
    raise AssertionError(f"{name} is finite")
