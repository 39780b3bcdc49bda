"""The arguments that the three algorithms share."""

from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Annotated, Any

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import Schedule

from sb3_trust import arguments as rules
from sb3_trust.arguments import Auto


@dataclass(eq=False, repr=False)
class SharedArguments:
    policy: Annotated[
        Any,
        rules.ANYTHING,
        "A policy class, or MlpPolicy, CnnPolicy, MultiInputPolicy, or their forms with masks (MaskableMlpPolicy), "
        "memory (MlpLstmPolicy) or both (MaskableMlpLstmPolicy).",
    ]
    env: Annotated[
        Any,
        rules.ANYTHING,
        "The environment, a VecEnv, a Gymnasium vector environment, or the id of a registered environment.",
    ]
    learning_rate: Annotated[
        float | Schedule | Auto,
        rules.or_schedule(rules.NON_NEGATIVE),
        "The optimizer's learning rate. In NPG and TRPO the optimizer trains the critic alone. None is 0.0025, or "
        "for images 0.001, falling to 0.0004 at 4×84×84; under `textbook` it is 0.001, or 0.0003 in AdaptiveKLPPO. "
        "On a replay, AdaptiveKLPPO's actor gets less of the default rate once the radius is under 0.03.",
    ] = None
    n_steps: Annotated[
        int | Auto,
        rules.integer(1),
        "Steps in each environment between updates. None is 1024 // n_envs, and at least 16, or 32 without a "
        "replay; under `textbook` it is 2,048.",
    ] = None
    batch_size: Annotated[
        int | Auto,
        rules.integer(1),
        "The largest minibatch for the optimizer; the rollout is split evenly. None is 256 for a rollout of 1,024 "
        "samples, and grows with the square root of its size; under `textbook` it is 64.",
    ] = None
    _: KW_ONLY
    gamma: Annotated[
        float | Auto,
        rules.UNIT,
        "The discount factor. None follows the length of an episode, from 0.99 to 0.999; it is 0.99 without a replay.",
    ] = None
    gae_lambda: Annotated[
        float | Auto,
        rules.UNIT,
        "GAE's trade-off between bias (0) and variance (1). None is 0.85; without a replay it is 0.95, or 0.9 for "
        "images with no LSTM.",
    ] = None
    target_kl: Annotated[
        float | Schedule | None,
        rules.or_schedule(rules.POSITIVE),
        "The radius: KL(old‖new), summed over action dimensions and averaged over states. None starts at about 0.04, "
        "or half that in NPG and TRPO without a replay. It narrows as the run goes on and when the return falls; "
        "under `textbook` it stays at 0.01.",
    ] = None
    ent_coef: Annotated[
        float | Schedule | Auto,
        rules.or_schedule(rules.FINITE),
        "The weight of the entropy bonus in the objective. None is 0, except that discrete actions get a small bonus "
        "while their entropy is under 45% of its largest value. Under `textbook`, None is plain 0.",
    ] = None
    cost_limit: Annotated[
        float | Schedule | dict[str, float | Schedule] | None,
        rules.LIMITS,
        "The most that an episode's sum of `info['cost']` may be, on average. A dict gives limits for up to 8 other "
        "keys of `info`.",
    ] = None
    reference_policy: Annotated[
        Any, rules.ANYTHING, "A policy, a model or a zip's path. The KL to a frozen copy of it is logged."
    ] = None
    reference_kl: Annotated[
        float | Schedule | None,
        rules.or_schedule(rules.POSITIVE),
        "The most that KL(π‖reference) may be, on average over the visited states.",
    ] = None
    n_critic_rollouts: Annotated[
        int | Auto,
        rules.integer(0),
        "The replay: how many of the last rollouts the critic is fitted on, before it gives the advantages. With 0 "
        "the advantages are the buffer's. None is 8. It is 0 for images, LSTMs, 64 or more environments, "
        "`clip_range_vf` and `textbook`.",
    ] = None
    n_actor_rollouts: Annotated[
        int | Auto,
        rules.integer(1),
        "How many of the replay's rollouts the actor learns from, with importance weights. None is 3, or 1 under "
        "`textbook`.",
    ] = None
    objective_terms: Annotated[
        dict[str, Callable[..., Any]] | None,
        rules.FUNCTIONS,
        "Further terms to maximize, by name. Each is a differentiable function of the policy and some samples.",
    ] = None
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
        "The plain algorithm: SB3's initial policy, and the values that libraries commonly use for every argument "
        "left at None.",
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
    policy_kwargs: Annotated[
        dict[str, Any] | Auto,
        rules.DICT,
        "Arguments for the policy class. Without a `net_arch`, a critic that is fitted on a replay has two layers of "
        "128.",
    ] = None
    verbose: Annotated[int, rules.ANYTHING, "0 is silent, 1 prints the log, 2 adds debug messages."] = 0
    seed: Annotated[int | None, rules.integer(0), "The seed for torch, NumPy, Python and the environments."] = None
    device: Annotated[
        Any, rules.ANYTHING, "The torch device. 'auto' takes a GPU only if the policy is large enough to gain."
    ] = "auto"
    _init_setup_model: InitVar[bool] = True
