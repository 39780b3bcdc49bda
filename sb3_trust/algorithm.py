"""SB3's life cycle for the three algorithms, and the steps that begin and end each of their updates."""

import contextlib
import copy
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeVar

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
from sb3_trust.compat.kinds import check_masking, contrib_policy, kind_of
from sb3_trust.compat.spaces import ACTION_SPACES, check_spaces
from sb3_trust.compat.switches import one_thread, unvalidated
from sb3_trust.compat.untrained import pass_extractor_to_critic
from sb3_trust.distributed.shared_run import SharedRun
from sb3_trust.distributed.world import World, join, select_gpu
from sb3_trust.networks.autograd import AutogradNetwork
from sb3_trust.networks.mlp.network import MlpNetwork
from sb3_trust.networks.network import Findings
from sb3_trust.networks.parameters import Checkpoint, state_tensors
from sb3_trust.rollout import buffers
from sb3_trust.scaling.exploration import ActionRange, RadiusSearch
from sb3_trust.scaling.rewards import Rewards
from sb3_trust.shared_arguments import SharedArguments
from sb3_trust.step import prepare
from sb3_trust.step.objectives import Objective, Surrogate, entropy_term, users_term
from sb3_trust.step.old_policy import OldPolicy
from sb3_trust.step.region import TrustRegion

Self = TypeVar("Self", bound="TrustRegionAlgorithm")

_PASSED_ON = (
    *("learning_rate", "n_steps", "gamma", "gae_lambda", "ent_coef", "use_sde", "sde_sample_freq", "seed", "device"),
    *("rollout_buffer_class", "rollout_buffer_kwargs", "stats_window_size", "tensorboard_log", "verbose"),
)
_TRANSIENT = (
    *("_runner", "_check_masks", "_use_masking", "_collected", "_radius_search", "_trying_noise", "_findings"),
    *("_world", "_shared_run", "_seeded_env", "_logged", "_auto_device"),
)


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
    _auto_device = _trying_noise = False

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
        if self.env is not None:  # Not in _setup_model, where a loaded model must get the policy that was saved.
            parts = self.policy_class, self.policy_kwargs, self.observation_space
            if self._preset.own_critic and building.can_have_own_critic(*parts):
                self.policy_kwargs.setdefault("share_features_extractor", False)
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
        task = defaults.Task(self.observation_space, self.action_space, self.n_envs, images, given)
        return {name: value for name, value in self._preset.arguments(task).items() if name in given}

    def _resolve_arguments(self) -> None:
        """Check the arguments, which a callback or ``load`` may have assigned, and fill in those left at None."""
        check_arguments(self, self._current_progress_remaining)
        chosen = {name: value for name, value in self._defaults().items() if getattr(self, name) is None}
        vars(self).update(chosen, _chosen=self._chosen | chosen)

    def _current(self, name: str) -> Any:
        return current(self, name, self._current_progress_remaining)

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
        fits = isinstance(self.action_space, spaces.Box) and building.is_stock_built(self.policy)
        return ActionRange(self.policy) if ours and fits else None

    # Learning

    def learn(
        self: Self,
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

    def _setup_learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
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
        return super()._setup_learn(total_timesteps, *args, **kwargs)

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
        finished = self._shared_run.rollout(collect) if self._shared_run else collect()
        if search := self._radius_search:
            done, radius = self._world.gather((search.done, search.radius))[0]
            search.rest(radius, done)
            if done:
                self._radius_search, self._statistics = None, self._statistics | {"noise chosen": True}
        return finished

    # The steps that every train() shares

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Any exception, Ctrl-C included, puts the weights, the optimizer and our own state back."""
        weights, optimizer = Checkpoint(state_tensors(self.policy)), self.policy.optimizer
        moments = {
            parameter: {key: x.clone() if th.is_tensor(x) else copy.deepcopy(x) for key, x in state.items()}
            for parameter, state in optimizer.state.items()
        }
        rates = [group["lr"] for group in optimizer.param_groups]
        own = {name: getattr(self, name) for name in self._update_state}
        try:
            with th.no_grad(), unvalidated(), one_thread(defaults.is_small(self.policy)):
                yield
        except BaseException:
            weights.restore()
            optimizer.zero_grad()
            optimizer.state.clear()
            optimizer.state.update(moments)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
            vars(self).update(own)
            raise

    def _trust_region(self) -> TrustRegion:
        """Read the buffer, take the policy as it is for the old one, and state the objective. No weight changes."""
        world, policy, buffer = self._world, self.policy, self.rollout_buffer
        with world.together():
            self._resolve_arguments()
            buffers.check_buffer(buffer)
        for key in self._logged:  # With a log_interval over 1, they would stand beside this update's.
            self.logger.name_to_value.pop(key, None)
            self.logger.name_to_excluded.pop(key, None)
        self._logged = ()
        policy.set_training_mode(False)
        self._update_learning_rate(policy.optimizer)

        rollout, findings = buffers.read(buffer, self.device), self._findings.about(policy)
        runner = self._usable_runner(lambda: rollout.probe(1).arrays())
        fast = runner is not None and runner.mlp.flat
        network = MlpNetwork(runner.mlp) if runner and fast else AutogradNetwork(policy, rollout, world, findings)
        chunks = rollout.chunks(network.chunk)
        old = OldPolicy(network, rollout, chunks)
        advantages = rollout.columns["advantages"] = self._advantages(rollout.columns["advantages"])
        terms = {
            "surrogate": (1.0, Surrogate(advantages)),
            "entropy": (self.ent_coef, entropy_term(network.calls, self.ent_coef)),
        }
        for name, function in (self.objective_terms or {}).items():
            terms[f"term_{name}"] = 1.0, users_term(name, function, network.calls, old, advantages)
        radius = self._current("target_kl")
        radius = self._preset.radius(self.action_space, self._n_rollouts) if radius is None else radius
        self._log(target_kl=radius, fast_path=int(fast))
        return TrustRegion(Objective(network, old, terms), chunks, radius, world)

    def _advantages(self, advantages: th.Tensor) -> th.Tensor:
        """As the objective takes them. They are 0 if the rewards said nothing, or the rollout tried out noises."""
        collected = self._collected if self._collected and self._collected.describes(self.rollout_buffer) else None
        rewards = Rewards(**self._statistics.get("rewards", {})).observe(collected, self._world)
        self._statistics = self._statistics | {"rewards": vars(rewards)}
        if self._trying_noise or (self._preset.waits_for_signal and not rewards.patience):
            return th.zeros_like(advantages)
        if not self.normalize_advantage:
            return advantages
        mean, variance = self._world.moments(advantages)
        return ((advantages.double() - mean) / (math.sqrt(variance) or math.inf)).float()

    def _prepare(self, region: TrustRegion) -> prepare.Scales:
        """Choose the update's coordinates. This can move the policy, by at most a quarter of the radius."""
        scales = prepare.Scales()
        if self.standardize:
            largest_value = Rewards(**self._statistics["rewards"]).largest_value(self.gamma)
            scales, self._statistics = prepare.standardize(region, self._statistics, largest_value, self._findings)
        if not isinstance(region.network, MlpNetwork):
            prepare.refresh_running_statistics(region)
        return scales

    def _why_no_step(self, region: TrustRegion, has_gradient: bool) -> str | None:
        """The reasons that all three classes can have."""
        if not has_gradient:
            if self._trying_noise:
                return "choosing the noise"
            silent = self._preset.waits_for_signal and not self._statistics["rewards"]["patience"]
            return "no reward signal" if silent else "zero gradient"
        return None if region.radius else "zero radius"

    def _finish(self, region: TrustRegion, n_updates: int) -> None:
        """Count the update, and log where it was last measured."""
        position, columns = region.position, region.rollout.columns
        self._n_rollouts, self._n_updates = self._n_rollouts + 1, self._n_updates + n_updates
        if position.kl:
            self._statistics = self._statistics | {"started": True}
        returns, errors = (
            self._world.moments(x)[1] for x in (columns["returns"], columns["returns"] - columns["values"])
        )
        terms = dict(position.terms)
        surrogate, entropy = terms.pop("surrogate"), terms.pop("entropy")
        self._log(
            kl_divergence_loss=position.kl,
            max_state_kl=position.max_state_kl,
            approx_kl=position.approx_kl,
            effective_sample_size=position.effective_samples,
            policy_objective=surrogate,
            policy_gradient_loss=-surrogate,
            entropy=entropy,
            entropy_loss=-entropy,
            explained_variance=1 - errors / returns if returns else math.nan,
            learning_rate=float(self.policy.optimizer.param_groups[0]["lr"]),
            **terms,
        )
        if isinstance(getattr(self.policy, "log_std", None), th.Tensor):
            self._log(std=self.policy.log_std.exp().mean().item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _log(self, **values: Any) -> None:
        for name, value in values.items():
            self.logger.record(f"train/{name}", value)
        self._logged += tuple(f"train/{name}" for name in values)

    # Saving and loading

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_TRANSIENT]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _TRANSIENT}

    def save(self, path: zips.Path, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does. The file is replaced in one step, so a failed save leaves the earlier one whole."""
        vars(self).update(zips.stamp(type(self)))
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
        cls: type[Self],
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
