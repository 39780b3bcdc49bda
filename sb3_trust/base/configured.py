"""The arguments that the three algorithms share, and the policy and buffer that are built from them."""

from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Annotated, Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.type_aliases import Schedule

from sb3_trust import arguments as rules
from sb3_trust.arguments import ArgumentError, Auto, check_arguments, warn
from sb3_trust.base import initial
from sb3_trust.base.spaces import ACTION_SPACES, check_spaces
from sb3_trust.distributed import select_gpu
from sb3_trust.policy.kinds import MASKED, RECURRENT, contrib_policy, kind_of
from sb3_trust.policy.parameters import Origin
from sb3_trust.tuning import tuning

_PASSED_ON = (
    *("learning_rate", "n_steps", "gamma", "gae_lambda", "ent_coef", "use_sde", "sde_sample_freq", "seed"),
    *("rollout_buffer_class", "rollout_buffer_kwargs", "stats_window_size", "tensorboard_log", "verbose"),
)


@dataclass(eq=False, repr=False)
class Configured(OnPolicyAlgorithm):
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ActorCriticPolicy,
        "CnnPolicy": ActorCriticCnnPolicy,
        "MultiInputPolicy": MultiInputActorCriticPolicy,
    }

    policy: Annotated[
        Any,
        rules.ANYTHING,
        "A policy class, or MlpPolicy, CnnPolicy, MultiInputPolicy, their Maskable forms (MaskableMlpPolicy) or "
        "their Lstm forms (MlpLstmPolicy).",
    ]
    env: Annotated[Any, rules.ANYTHING, "The environment, a VecEnv, or the id of a registered environment."]
    learning_rate: Annotated[
        float | Schedule | Auto,
        rules.or_schedule(rules.NON_NEGATIVE),
        "The optimizer's learning rate. In NPG and TRPO the optimizer trains the critic alone. None is 0.003, or "
        "0.0005 if the observations hold images; under `textbook` it is 0.001, or 0.0003 in AdaptiveKLPPO.",
    ] = None
    n_steps: Annotated[
        int | Auto,
        rules.integer(1),
        "Steps in each environment between updates. None shares 1,024 among the environments, with at least 32 "
        "each; under `textbook` it is 2,048 each.",
    ] = None
    batch_size: Annotated[
        int | Auto,
        rules.integer(1),
        "The largest minibatch for the optimizer; the rollout is split evenly. None is a quarter of the rollout, kept "
        "between 16 and 256, or 64 under `textbook`.",
    ] = None
    _: KW_ONLY
    gamma: Annotated[
        float | Auto,
        rules.UNIT,
        "The discount factor. None is 0.995, or 0.99 for a Box of over 6 actions and under `textbook`.",
    ] = None
    gae_lambda: Annotated[
        float | Auto,
        rules.UNIT,
        "GAE's trade-off between bias (0) and variance (1). None is 0.92 to 0.98, by the action space, or 0.95 "
        "under `textbook`.",
    ] = None
    target_kl: Annotated[
        float | Schedule | None,
        rules.or_schedule(rules.POSITIVE),
        "The radius: KL(old‖new), summed over action dimensions and averaged over states. None starts at 0.015 "
        "to 0.03, by the action space, and narrows as updates accumulate; under `textbook` it stays at 0.01.",
    ] = None
    ent_coef: Annotated[float, rules.FINITE, "The weight of the entropy bonus in the objective."] = 0.0
    normalize_advantage: Annotated[
        bool, rules.BOOLEAN, "Give the advantages of each rollout a mean of 0 and a variance of 1."
    ] = True
    standardize: Annotated[
        bool | Auto,
        rules.BOOLEAN,
        "Update in coordinates that do not depend on the units of observations, actions and rewards. None is on, "
        "unless `textbook`.",
    ] = None
    textbook: Annotated[
        bool,
        rules.BOOLEAN,
        "The published algorithm: SB3's initial policy, and the papers' values for every argument left at None.",
    ] = False
    fast_path: Annotated[
        bool,
        rules.BOOLEAN,
        "Run the MLPs of stock policies on their weights directly, and compute their values in batches. "
        "False calls the policy at every step, and uses autograd.",
    ] = True
    distributed: Annotated[
        bool, rules.BOOLEAN, "Under torchrun, train one model on all ranks. False keeps the ranks independent."
    ] = True
    use_sde: Annotated[bool, rules.BOOLEAN, "Explore with generalized state-dependent exploration (gSDE)."] = False
    sde_sample_freq: Annotated[
        int, rules.integer(-1), "Steps between draws of gSDE's noise matrix; -1 draws once for each rollout."
    ] = -1
    rollout_buffer_class: Annotated[
        type[RolloutBuffer] | None, rules.CLASS, "The buffer class. None chooses for the policy and observations."
    ] = None
    rollout_buffer_kwargs: Annotated[dict[str, Any] | Auto, rules.DICT, "Further arguments for the buffer."] = None
    stats_window_size: Annotated[int, rules.integer(1), "How many episodes the logged means cover."] = 100
    tensorboard_log: Annotated[str | None, rules.ANYTHING, "The folder for TensorBoard logs."] = None
    policy_kwargs: Annotated[dict[str, Any] | Auto, rules.DICT, "Arguments for the policy class."] = None
    verbose: Annotated[int, rules.ANYTHING, "0 is silent, 1 prints the log, 2 adds debug messages."] = 0
    seed: Annotated[int | None, rules.integer(0), "The seed for torch, NumPy, Python and the environments."] = None
    device: Annotated[Any, rules.ANYTHING, "The torch device; 'auto' takes a GPU if there is one."] = "auto"
    _init_setup_model: InitVar[bool] = True

    def __post_init__(self, _init_setup_model: bool) -> None:
        self._current_progress_remaining = 1.0
        self._chosen: dict[str, Any] = {}
        check_arguments(self)
        given = vars(self)
        OnPolicyAlgorithm.__init__(
            self,
            given.pop("policy"),
            self.env,
            **{name: given[name] for name in _PASSED_ON},
            # NPG and TRPO use neither. PPO's values let PPO go on training from their zips.
            vf_coef=given.get("vf_coef", 0.5),
            max_grad_norm=given.get("max_grad_norm", 0.5),
            policy_kwargs=dict(self.policy_kwargs or {}),
            device=self.device,
            supported_action_spaces=ACTION_SPACES,
            _init_setup_model=False,
        )
        if _init_setup_model:
            self._setup_model()

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        return self.policy_aliases.get(policy_name) or contrib_policy(policy_name, list(self.policy_aliases))

    def _has_images(self) -> bool:
        return initial.has_images(self.observation_space, self.policy_kwargs)

    def _defaults(self) -> dict[str, Any]:
        """Values for the arguments that were left at None."""
        if self.textbook:
            published = {"learning_rate": 1e-3, "n_steps": 2048, "batch_size": 64, "gamma": 0.99, "gae_lambda": 0.95}
            return published | {"standardize": False}
        n_steps = max(1024 // self.n_envs, 32)
        return {
            "learning_rate": 5e-4 if self._has_images() else 3e-3,
            "n_steps": n_steps,
            "batch_size": min(max((self.n_steps or n_steps) * self.n_envs // 4, 16), 256),
            "gamma": tuning(self.action_space).gamma,
            "gae_lambda": tuning(self.action_space).gae_lambda,
            "standardize": True,
        }

    def _check_arguments(self) -> None:
        check_arguments(self)
        for name, value in self._defaults().items():
            if getattr(self, name) is None:
                setattr(self, name, value)
                self._chosen = self._chosen | {name: value}

    def _check_rollout(self) -> None:
        size = self.n_steps * self.n_envs
        if size == 1 and self.normalize_advantage:
            raise ArgumentError("`n_steps * n_envs` must be greater than 1 to normalize the advantages.")
        if size < 64 or (size < 256 and self.n_steps < 16):
            warn(
                f"A rollout of n_steps * n_envs = {size} samples is too small for {type(self).__name__}, which "
                f"estimates a KL from it. Leave n_steps out, or use n_steps={self._defaults()['n_steps']}."
            )

    def _setup_model(self) -> None:
        loading = vars(self).pop("_loading", False)  # SB3's load can tell us things only by setting attributes.
        self._current_progress_remaining = max(self._current_progress_remaining, 0.0)  # Other zips hold an overshoot.
        self._check_arguments()
        check_spaces(self.observation_space, self.action_space)
        if self.env is not None:
            self._check_rollout()
        if self.distributed:
            select_gpu(self.device)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self._build_policy(new=not loading)
        self._build_buffer()

    def _build_policy(self, new: bool) -> None:
        masked = kind_of(self.policy_class) is MASKED
        if masked and isinstance(self.action_space, spaces.Box):
            raise ValueError("A Maskable policy needs Discrete, MultiDiscrete or MultiBinary actions, not a Box.")
        if new and not self.textbook:
            self.policy_kwargs = initial.with_own_critic(self.policy_class, self.policy_kwargs, self.observation_space)
        kwargs = self.policy_kwargs if masked else {"use_sde": self.use_sde, **self.policy_kwargs}
        self.policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **kwargs)
        self.policy.to(self.device)
        self._maybe_recommend_cpu()
        initial.remember_own_critic(self.policy)
        initial.fuse_optimizer(self.policy.optimizer)
        stock = initial.is_stock_built(self.policy)
        if stock and not self.textbook and not kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}:
            initial.quicken_optimizer(self.policy)
        ours = new and stock
        if ours and not self.textbook and isinstance(self.action_space, spaces.Box) and "log_std_init" not in kwargs:
            initial.fit_exploration(self.policy)
            if self.use_sde:
                self.policy.reset_noise()
        self._mark_untouched(ours)

    def _build_buffer(self) -> None:
        kind, kwargs = kind_of(self.policy_class), dict(self.rollout_buffer_kwargs)
        stock = kind.buffer_class(self.observation_space)
        self.rollout_buffer_class = self.rollout_buffer_class or stock
        if kind.prefix and not any(base.__module__ == stock.__module__ for base in self.rollout_buffer_class.__mro__):
            raise ArgumentError(f"`rollout_buffer_class` must be a {stock.__name__} for this policy.")
        if kind is RECURRENT:
            from sb3_contrib.common.recurrent.type_aliases import RNNStates

            shape = self.policy.lstm_actor.num_layers, self.n_envs, self.policy.lstm_actor.hidden_size
            kwargs["hidden_state_shape"] = (self.n_steps, *shape)
            saved = vars(self).get("_last_lstm_states") if self._last_obs is not None else None
            states = saved or [[th.zeros(shape)] * 2] * 2
            self._last_lstm_states = RNNStates(*(tuple(state.to(self.device) for state in pair) for pair in states))
        self.rollout_buffer = self.rollout_buffer_class(
            self.n_steps,
            self.observation_space,
            self.action_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **kwargs,
        )

    def _weights(self) -> list[th.Tensor]:
        return [p for name, p in self.policy.named_parameters() if name != "log_std" and not th.nn.parameter.is_lazy(p)]

    def _mark_untouched(self, untouched: bool) -> None:
        self._initial_weights = Origin(self._weights()) if untouched else None

    def _untouched(self) -> bool:
        """Whether the weights are still the random ones that SB3 drew."""
        origin = self._initial_weights
        return origin is not None and origin.values.keys() == set(self._weights()) and not origin.displacement()
