"""SB3's life cycle for the three algorithms, and the steps that begin and end each of their updates."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust import defaults
from sb3_trust.arguments import ArgumentError, arguments, check_arguments, current, warn, without_foreign
from sb3_trust.collect.collector import Collector
from sb3_trust.compat import building, zips
from sb3_trust.compat.cost_critics import build_cost_critic, saved_state
from sb3_trust.compat.critic_widths import wide_layers
from sb3_trust.compat.dummy_vec_env import quick_copies
from sb3_trust.compat.kinds import check_masking, contrib_policy, kind_of
from sb3_trust.compat.spaces import ACTION_SPACES, check_spaces
from sb3_trust.compat.switches import one_numpy_thread, one_thread, same_noise, unvalidated
from sb3_trust.compat.untrained import pass_extractor_to_critic
from sb3_trust.distributed.shared_run import SharedRun
from sb3_trust.distributed.world import World, join, select_gpu
from sb3_trust.networks.autograd import AutogradNetwork
from sb3_trust.networks.mlp.network import MlpNetwork
from sb3_trust.networks.network import Findings, Network
from sb3_trust.networks.parameters import state_tensors, undone_on_error
from sb3_trust.rollout import buffers
from sb3_trust.rollout.data import Rollout
from sb3_trust.rollout.replay import Replay
from sb3_trust.scaling.exploration import ActionRange, RadiusSearch
from sb3_trust.shared_arguments import SharedArguments
from sb3_trust.step.constraints import Constraints
from sb3_trust.step.limits import Limits
from sb3_trust.step.reference import frozen_copy, is_frozen
from sb3_trust.step.update import Update
from sb3_trust.vector.adapter import innermost

_PASSED_ON = (
    *("learning_rate", "n_steps", "gamma", "gae_lambda", "ent_coef", "use_sde", "sde_sample_freq", "seed", "device"),
    *("rollout_buffer_class", "rollout_buffer_kwargs", "stats_window_size", "tensorboard_log", "verbose"),
)
_TRANSIENT = (
    *("_runner", "_check_masks", "_use_masking", "_collected", "_radius_search", "_trying_noise", "_findings"),
    *("_world", "_shared_run", "_seeded_env", "_logged", "_auto_device", "_replay"),
)


class _OursUntilAssigned:
    """For an argument whose default adapts: assigning it ends that, even if the value is the same. Reads are plain."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, model: Any, value: Any) -> None:
        chosen = {name: x for name, x in vars(model).get("_chosen", {}).items() if name != self._name}
        vars(model).update({self._name: value}, _chosen=chosen)


class TrustRegionAlgorithm(SharedArguments, Collector):
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ActorCriticPolicy,
        "CnnPolicy": ActorCriticCnnPolicy,
        "MultiInputPolicy": MultiInputActorCriticPolicy,
    }
    _update_state: ClassVar[tuple[str, ...]] = ("_statistics", "_n_rollouts", "_n_updates")
    """Attributes that an update replaces, and never edits in place."""

    _shared_run: SharedRun | None = None
    _seeded_env: VecEnv | None = None
    _logged: tuple[str, ...] = ()
    _replay: Replay | None = None
    _saved_radius: float | None = None
    """The first radius of a model that was saved in format 1, which narrowed by another rule."""
    _auto_device = _trying_noise = _episodes_go_on = False
    ent_coef: Any = _OursUntilAssigned()
    gamma: Any = _OursUntilAssigned()
    gae_lambda: Any = _OursUntilAssigned()

    # Building

    def __post_init__(self, _init_setup_model: bool) -> None:
        check_arguments(self, progress=1.0)
        given, automatic = vars(self), self.device == "auto"
        Collector.__init__(
            self,
            given.pop("policy"),
            self.env,
            **{name: given[name] for name in _PASSED_ON},
            # NPG and TRPO use neither. PPO's values let PPO go on training from their zips.
            vf_coef=given.get("vf_coef", 0.5),
            max_grad_norm=given.get("max_grad_norm", 0.5),
            policy_kwargs=dict(self.policy_kwargs or {}),
            supported_action_spaces=ACTION_SPACES,
            _init_setup_model=False,
        )
        self._auto_device, self._n_rollouts = automatic, 0
        self._chosen: dict[str, Any] = {}
        self._statistics: dict[str, Any] = {}
        self._cost_critics: dict[str, Any] = {}
        self._cost_weights: dict[str, Any] = {}
        if self.env is not None:  # Not in _setup_model, where a loaded model must get the policy that was saved.
            parts = self.policy_class, self.policy_kwargs, self.observation_space
            if self._preset.own_critic and building.suits_own_critic(*parts):
                self.policy_kwargs.setdefault("share_features_extractor", False)
            if self._defaults()["n_critic_rollouts"] and building.suits_wide_critic(*parts):
                self.policy_kwargs["net_arch"] = wide_layers()
        if _init_setup_model:
            self._setup_model()

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        return self.policy_aliases.get(policy_name) or contrib_policy(policy_name, list(self.policy_aliases))

    @property
    def _preset(self) -> defaults.Preset:
        return defaults.preset(self.textbook)

    @functools.cached_property
    def _findings(self) -> Findings:
        return Findings()

    def _defaults(self) -> dict[str, Any]:
        given = {name: getattr(self, name, None) for name in arguments(type(self))}
        images = building.has_images(self.observation_space, self.policy_kwargs)
        task = defaults.Task(
            self.observation_space, self.action_space, self.n_envs, images, kind_of(self.policy_class).recurrent, given
        )
        return {name: value for name, value in self._preset.arguments(task).items() if name in given}

    def _resolve_arguments(self) -> None:
        """Check the arguments, which a callback or ``load`` may have assigned, and fill in those left at None."""
        check_arguments(self, self._current_progress_remaining)
        chosen = {name: value for name, value in self._defaults().items() if getattr(self, name) is None}
        vars(self).update(chosen, _chosen=self._chosen | chosen)
        self._cost_limits()
        if self.reference_policy is None and self.reference_kl is not None:
            raise ArgumentError("`reference_kl` needs a `reference_policy`.")
        if isinstance(self.reference_policy, str | os.PathLike):
            self.reference_policy = self.load(os.fspath(self.reference_policy), device="cpu", seed=None)
        if self.reference_policy is not None and not is_frozen(self.reference_policy):
            policy = getattr(self.reference_policy, "policy", self.reference_policy)
            self.reference_policy = frozen_copy(policy, self.observation_space, self.action_space)

    def _is_ours(self, name: str) -> bool:
        """Whether an argument was left to our defaults, and has not been assigned since."""
        return not self.textbook and name in self._chosen and self._chosen[name] == getattr(self, name)

    def _current(self, name: str) -> Any:
        return current(name, getattr(self, name), self._current_progress_remaining)

    def _setup_model(self) -> None:
        self._current_progress_remaining = max(self._current_progress_remaining, 0.0)  # Other zips hold an overshoot.
        self._resolve_arguments()
        check_spaces(self.observation_space, self.action_space)
        if self.env is not None:
            self._check_rollout_size()
        if self.device.type == "mps":
            raise ArgumentError("`device` cannot be 'mps', which has no double precision for the KL. Use 'cpu'.")
        if self.distributed:
            select_gpu(self.device)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = building.build_policy(self)
        if self._auto_device and not defaults.suits_gpu(self.policy, self.n_envs):
            self.device = th.device("cpu")
        self.policy.to(self.device)
        self._tune_optimizer()
        if action_range := self._action_range():
            action_range.explore(action_range.first, before=1)
            if self.use_sde:
                self.policy.reset_noise()
        if kind_of(self.policy_class).recurrent:
            saved = None if self._last_obs is None else self._last_lstm_states
            self._last_lstm_states = building.lstm_states(self.policy, self.n_envs, saved)
        self.rollout_buffer = building.build_buffer(self)

    def _check_rollout_size(self) -> None:
        size = self.n_steps * self.n_envs
        if size == 1 and self.normalize_advantage:
            raise ArgumentError("`n_steps * n_envs` must be greater than 1 to normalize the advantages.")
        if size < 64 or (size < 256 and self.n_steps < 16):
            warn(
                f"A rollout of n_steps * n_envs = {size} samples is too small for {type(self).__name__}, which "
                f"estimates a KL from it. Leave n_steps out, or use n_steps={self._defaults()['n_steps']}."
            )

    def _tune_optimizer(self) -> None:
        chosen = self.policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}
        ours = building.is_stock_built(self.policy) and not chosen
        building.tune_optimizer(self.policy.optimizer, self._preset.adam_betas if ours else None)

    def _action_range(self) -> ActionRange | None:
        """If the initial noise is ours to choose."""
        ours = self._preset.fitted_exploration and "log_std_init" not in self.policy_kwargs
        fits = isinstance(self.policy.action_space, spaces.Box) and building.is_stock_built(self.policy)
        return ActionRange(self.policy) if ours and fits else None

    # Learning

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
    ) -> Self:
        """Train for at least ``total_timesteps`` steps, as in SB3.

        :param tb_log_name: The name of the run in TensorBoard. None is the name of the class.
        :param reset_num_timesteps: True begins a new run, in which the default radius is wide again.
        :param use_masking: False ignores the environment's action masks.
        """
        self._use_masking = use_masking
        if reset_num_timesteps:
            self._n_rollouts = 0
        name = type(self).__name__ if tb_log_name is None else tb_log_name
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ArgumentError("The model has no environment: pass `env` to load(), or call set_env().")
        if self._use_masking:
            check_masking(kind_of(self.policy_class), self.env)
        if self._preset.own_critic and not self._n_updates:
            pass_extractor_to_critic(self.policy)
        self._world = join(self.device) if self.distributed else World()
        self._shared_run = self._follow_rank_0() if self._world.size > 1 else None
        actions = None if "noise chosen" in self._statistics or self._radius_search else self._action_range()
        if actions and actions.is_in_doubt(noise_too=not self.num_timesteps):
            self._radius_search = RadiusSearch(actions, np.random.default_rng(self.seed))
        if (self._cost_keys() or self.reference_policy is not None) and not buffers.keeps_order(self.rollout_buffer):
            raise ArgumentError("`cost_limit` and `reference_policy` need a buffer that does not override get().")
        if reset_num_timesteps or self._last_obs is None:
            self._replay, self._episodes_go_on = None, False
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _follow_rank_0(self) -> SharedRun:
        """Take its weights and its state, and give a new environment seeds of this rank's own."""
        seed = self.seed if self.seed is not None and not self.num_timesteps else int(th.randint(2**30, ()))
        own = {name: getattr(self, name) for name in ("num_timesteps", *self._update_state)}
        run = SharedRun(self, self._world)
        seed, state = run.begin(state_tensors(self.policy), (seed, own))
        vars(self).update(state)
        if self.env is not self._seeded_env:
            self.set_random_seed(seed + self._world.rank * self.n_envs)
            self._last_obs, self._seeded_env = None, self.env
        if self._world.rank:
            self.set_logger(Logger(None, []))
        return run

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if self._shared_run is None:
            return super()._init_callback(callback, progress_bar)
        return super()._init_callback(self._shared_run.callbacks(super()._init_callback(callback), progress_bar))

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots, and schedules must not go below their end.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        self._trying_noise = self._radius_search is not None
        collect = functools.partial(super().collect_rollouts, env, callback, rollout_buffer, n_rollout_steps)
        with one_numpy_thread(self.n_envs > 1 and defaults.is_small(self.policy)), quick_copies(innermost(env)):
            finished = self._shared_run.rollout(collect) if self._shared_run else collect()
        self._episodes_go_on &= finished
        if search := self._radius_search:
            done, radius = self._world.gather((search.done, search.radius))[0]
            search.rest(radius, done)
            if done:
                self._radius_search, self._statistics = None, self._statistics | {"noise chosen": True}
        return finished

    # What surrounds every train()

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[Update]:
        """Any exception, Ctrl-C included, leaves the weights, the optimizers and our own state as they were."""
        with self._world.together():
            self._resolve_arguments()
            buffers.check_buffer(self.rollout_buffer)
        self.policy.set_training_mode(False)
        carried = self._statistics, self._replay, self._collected, self._trying_noise, self._episodes_go_on
        update = Update(self, self._world, self._findings.about(self.policy), *carried, self._n_rollouts)
        own = {name: getattr(self, name) for name in self._update_state}
        with one_thread(defaults.is_small(self.policy)), contextlib.ExitStack() as stack:
            for policy in (self.policy, *map(self._cost_critic, self._cost_keys())):
                stack.enter_context(undone_on_error(policy))
            stack.push(lambda error, *_: vars(self).update(own) if error else None)
            with th.no_grad(), unvalidated():
                self._update_learning_rate([x.optimizer for x in (self.policy, *self._cost_critics.values())])
                yield update
            self._statistics, self._n_rollouts = update.statistics, self._n_rollouts + 1
        self._replay, self._episodes_go_on = update.replay if update.recomputes else None, True
        self._follow_horizon(update)
        for key in self._logged:  # With a log_interval over 1, they would stand beside this update's.
            self.logger.name_to_value.pop(key, None)
            self.logger.name_to_excluded.pop(key, None)
        self._logged = tuple(f"train/{name}" for name in update.log)
        for key, value in zip(self._logged, update.log.values(), strict=True):
            self.logger.record(key, value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _network(self, rollout: Rollout) -> Network:
        runner = self._usable_runner(lambda: rollout.probe(1).arrays())
        if runner and runner.mlp.flat:
            return MlpNetwork(runner.mlp)
        return AutogradNetwork(self.policy, rollout, self._world, self._findings)

    def _radius(self) -> float:
        if self.target_kl is not None:
            return self._current("target_kl")
        if self._saved_radius and not self.textbook:
            return self._saved_radius / min(1 + self._n_rollouts / 200, 10)
        samples = self.n_steps * self.n_envs * self._world.size
        return self._preset.radius(samples, self._n_rollouts, hasattr(self, "n_epochs"), bool(self.n_critic_rollouts))

    def _follow_horizon(self, update: Update) -> None:
        """Choose ``gamma`` and ``gae_lambda`` for the next rollout, unless the user has."""
        if self._preset.horizon and self.n_critic_rollouts:
            length = update.episode_length if update.recomputes else None
            for name, value in self._preset.horizon(length, update.rewards.can_terminate).items():
                if self._is_ours(name):
                    vars(self).update({name: value}, _chosen=self._chosen | {name: value})
                    setattr(self.rollout_buffer, name, value)

    def _build_objective(self, update: Update, critic_epochs: int) -> Constraints:
        """Give the trust region its objective, and return the constraints of any cost limits and reference."""
        if self.target_kl is None and not self.textbook and self.cost_limit is None:
            update.follow_pace()
        ent_coef = None if self._is_ours("ent_coef") else self._current("ent_coef")
        objective, limits = update.objective(ent_coef), Limits(update)
        for key, limit in self._cost_limits().items():
            limits.add_cost(key, limit, self._cost_critics[key], critic_epochs)
        if self.reference_policy is not None:
            limits.add_reference(self.reference_policy, self._current("reference_kl"))
        update.region.set_objective(objective | limits.terms)
        return limits.constraints()

    def _cost_limits(self) -> dict[str, float]:
        limits = self.cost_limit if isinstance(self.cost_limit, dict) else {"cost": self.cost_limit}
        progress = self._current_progress_remaining
        return {key: float(current("cost_limit", x, progress)) for key, x in limits.items() if x is not None}

    def _cost_keys(self) -> list[str]:
        return list(self._cost_limits())

    def _cost_critic(self, key: str) -> Any:
        if key not in self._cost_critics:
            with same_noise(len(self._cost_critics), self.device):  # A loaded run then draws what the saved one would.
                critic = build_cost_critic(self, self._cost_weights.get(key))
            self._world.broadcast(state_tensors(critic))
            self._cost_critics = self._cost_critics | {key: critic}
        return self._cost_critics[key]

    # Saving and loading

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_TRANSIENT, "_cost_critics"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _TRANSIENT}

    def save(self, path: zips.Path, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does. The file is replaced in one step, so a failed save leaves the earlier one whole."""
        vars(self).update(zips.stamp(type(self)))
        self._cost_weights |= {key: saved_state(critic) for key, critic in self._cost_critics.items()}
        write = super().save
        zips.write_zip(path, lambda target: write(target, exclude, include))

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Set the weights as SB3 does. The optimizer starts afresh if the given one is of another kind or size."""
        params = load_path_or_dict
        if not isinstance(params, dict):
            params = load_from_zip_file(params, device=device, load_data=False)[1]
        super().set_parameters(zips.fitted_parameters(params, self.policy), exact_match, device)
        self._radius_search = None

    @classmethod
    def load(
        cls,
        path: zips.Path,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does: a zip of ours, of sb3-contrib's TRPO, or, as a warm start, of PPO, A2C and their kin."""
        saved = zips.Saved(path, custom_objects)
        n_envs = None if env is None else getattr(env, "num_envs", 1)
        custom_objects, attributes = saved.for_load(cls, n_envs, without_foreign(cls, kwargs))
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **attributes)
        for name in saved.leftovers(cls):
            vars(model).pop(name, None)
        if saved.is_warm_start(cls):
            building.reset_optimizer(model.policy.optimizer)
            model._tune_optimizer()
        return model
