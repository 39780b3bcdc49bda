"""Acting, collecting, and the frame around every update."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.arguments import ArgumentError, current
from sb3_trust.base.storable import Storable
from sb3_trust.collect.loop import collect
from sb3_trust.distributed import World, join
from sb3_trust.distributed.team import Team, TeamProgressBar
from sb3_trust.mlp import MlpNetwork, MlpRunner, recognize
from sb3_trust.policy.actions import MaskChecker
from sb3_trust.policy.kinds import MASKED, check_masking, kind_of
from sb3_trust.policy.network import AutogradNetwork
from sb3_trust.policy.parameters import Origin, state_tensors
from sb3_trust.policy.region import TrustRegion
from sb3_trust.policy.samples import check_buffer
from sb3_trust.policy.update import Update
from sb3_trust.switches import unvalidated
from sb3_trust.tuning import tuning

Self = TypeVar("Self", bound="TrustRegionAlgorithm")

_TRANSIENT = ("_runner", "_check_masks", "_world", "_team", "_team_env", "_use_masking")


class TrustRegionAlgorithm(Storable):
    _update_state: ClassVar[tuple[str, ...]] = ("_statistics", "_n_rollouts", "_n_updates")
    """Attributes that an update replaces, and never edits in place."""

    _runner: MlpRunner | None = None
    _world = World()
    _team: Team | None = None
    _team_env: VecEnv | None = None
    _use_masking = True

    def __post_init__(self, _init_setup_model: bool) -> None:
        self._statistics: dict[str, Any] = {}
        self._n_rollouts = 0
        super().__post_init__(_init_setup_model)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_TRANSIENT]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _TRANSIENT}

    def _fast_runner(self, recheck: bool = True) -> MlpRunner | None:
        """The one place where the fast path is chosen. Without ``recheck``, an earlier "no" stands."""
        if not self.fast_path:
            return None
        runner = self._runner
        stale = runner is not None and not (runner.mlp.policy is self.policy and runner.mlp.is_current())
        if recheck or stale or "_runner" not in vars(self):
            mlp = recognize(self.policy)
            self._runner = MlpRunner(mlp) if mlp else None
        return self._runner

    @functools.cached_property
    def _check_masks(self) -> MaskChecker:
        if kind_of(self.policy_class) is not MASKED:
            raise ValueError("action_masks needs a Maskable policy, such as MaskableMlpPolicy.")
        return MaskChecker(self.action_space)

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
        extra = {}
        if action_masks is not None:
            extra["action_masks"] = self._check_masks(action_masks, "in predict()")
        if (runner := self._fast_runner(recheck=False)) and runner.mlp.in_eval_mode():
            actions = runner.predict(observation, deterministic, extra.get("action_masks"))
            if actions is not None:
                return actions, state
        return self.policy.predict(observation, state, episode_start, deterministic, **extra)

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
        :param use_masking: False ignores the environment's action masks.
        """
        self._use_masking = use_masking
        name = type(self).__name__ if tb_log_name is None else tb_log_name
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)

    def _setup_learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ArgumentError("The model has no environment: pass `env` to load(), or call set_env().")
        if self._use_masking:
            check_masking(kind_of(self.policy_class), self.env)
        self._world = join(self.device) if self.distributed else World()
        self._team = Team(self, self._world, self.env is not self._team_env) if self._world.size > 1 else None
        self._team_env = self.env
        return super()._setup_learn(total_timesteps, *args, **kwargs)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if self._team is None:
            return super()._init_callback(callback, progress_bar)
        callback = super()._init_callback(callback)
        self._team.prepare(callback)
        if progress_bar and self._world.rank == 0:
            return super()._init_callback(CallbackList([callback, TeamProgressBar()]))
        return callback

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots, and schedules must not go below their end.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        if self._team is None:
            return collect(self, env, callback, rollout_buffer, n_rollout_steps)
        self._team.begin_rollout()
        with self._world.together():
            finished = collect(self, env, callback, rollout_buffer, n_rollout_steps)
        return self._team.end_rollout(finished)

    def _current_target_kl(self) -> float:
        if self.target_kl is not None:
            return current(self, "target_kl")
        if self.textbook:
            return 0.01
        # By updates made, not by progress, so that it does not matter how a run is divided into calls to learn().
        return tuning(self.action_space).target_kl / min(1 + self._n_rollouts / 200, 10)

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Any exception, Ctrl-C included, puts the weights, the optimizer and our own state back."""
        weights, optimizer = Origin(state_tensors(self.policy)), self.policy.optimizer
        moments = {
            parameter: {key: x.clone() if th.is_tensor(x) else copy.deepcopy(x) for key, x in state.items()}
            for parameter, state in optimizer.state.items()
        }
        rates = [group["lr"] for group in optimizer.param_groups]
        own = {name: getattr(self, name) for name in self._update_state}
        try:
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

    @contextlib.contextmanager
    def _update(self) -> Iterator[Update]:
        """The frame of ``train``: checks, the old policy and its preparation before; the common log after."""
        with self._world.together():
            self._check_arguments()
            check_buffer(self.rollout_buffer)
        self.policy.set_training_mode(False)
        with self._all_or_nothing(), th.no_grad(), unvalidated():
            self._update_learning_rate(self.policy.optimizer)
            learning_rate = float(self.policy.optimizer.param_groups[0]["lr"])
            samples, runner = kind_of(self.policy_class).samples(self.policy, self.rollout_buffer), self._fast_runner()
            mlp = runner.mlp if runner and runner.mlp.flat else None
            network = MlpNetwork(mlp, samples) if mlp else AutogradNetwork(samples, self._world)
            region = TrustRegion(samples, network, self._world, self.normalize_advantage, self.ent_coef)
            update = Update(region, self._current_target_kl())
            if self.standardize:
                self._statistics = update.standardize(self._statistics, self._untouched() and learning_rate > 0)
            if mlp is None:
                update.refresh_running_statistics()
            yield update
            self._n_rollouts += 1
            self._log(**update.report(), learning_rate=learning_rate, fast_path=int(mlp is not None))
        self._mark_untouched(False)
        if isinstance(getattr(self.policy, "log_std", None), th.Tensor):
            self._log(std=self.policy.log_std.exp().mean().item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _log(self, **values: Any) -> None:
        for name, value in values.items():
            self.logger.record(f"train/{name}", value)
