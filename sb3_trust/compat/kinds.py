"""The kinds of policy: plain, masked and recurrent. sb3-contrib is imported only for its own policies."""

import importlib
from typing import Any, NamedTuple

from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_trust.arguments import warn
from sb3_trust.compat.stock import inherits
from sb3_trust.extras import needs_extra

NOT_BOTH = "Action masks and recurrence cannot be used together: choose a Maskable policy or an Lstm policy."

_CONTRIB_POLICIES = {
    "MaskableMlpPolicy": ("maskable", "MaskableActorCriticPolicy"),
    "MaskableCnnPolicy": ("maskable", "MaskableActorCriticCnnPolicy"),
    "MaskableMultiInputPolicy": ("maskable", "MaskableMultiInputActorCriticPolicy"),
    "MlpLstmPolicy": ("recurrent", "RecurrentActorCriticPolicy"),
    "CnnLstmPolicy": ("recurrent", "RecurrentActorCriticCnnPolicy"),
    "MultiInputLstmPolicy": ("recurrent", "RecurrentMultiInputActorCriticPolicy"),
}


class Kind(NamedTuple):
    package: str
    prefix: str
    masked: bool = False
    recurrent: bool = False

    def buffer_class(self, observation_space: spaces.Space) -> Any:
        name = f"{self.prefix}{'Dict' if isinstance(observation_space, spaces.Dict) else ''}RolloutBuffer"
        return getattr(importlib.import_module(f"{self.package}.buffers"), name)


PLAIN = Kind("stable_baselines3.common", "")
MASKED = Kind("sb3_contrib.common.maskable", "Maskable", masked=True)
RECURRENT = Kind("sb3_contrib.common.recurrent", "Recurrent", recurrent=True)


def kind_of(policy_class: type) -> Kind:
    masked, recurrent = (inherits(policy_class, f"{name}ActorCriticPolicy") for name in ("Maskable", "Recurrent"))
    if masked and recurrent:
        raise ValueError(NOT_BOTH)
    return MASKED if masked else RECURRENT if recurrent else PLAIN


def check_masking(kind: Kind, env: VecEnv) -> None:
    """The policy and the environment should agree on whether there are action masks."""
    if kind.masked:
        if not env.has_attr("action_masks"):
            raise ValueError(
                "Environment does not support action masking: a Maskable policy needs an action_masks() method. "
                "Add one, or wrap the environment in sb3_contrib's ActionMasker."
            )
    # Other VecEnvs often answer for any attribute, or for none.
    elif isinstance(_innermost(env), DummyVecEnv | SubprocVecEnv) and env.has_attr("action_masks"):
        advice = "To ignore this environment's masks, call learn(..., use_masking=False)."
        if kind.recurrent:
            raise ValueError(f"{NOT_BOTH} {advice}")
        warn(f"The environment has action masks, which only a policy such as MaskableMlpPolicy obeys. {advice}")


def _innermost(env: Any) -> Any:
    """``env.unwrapped``, also where the innermost is no subclass of VecEnv."""
    return _innermost(env.venv) if isinstance(env, VecEnvWrapper) else env


def contrib_policy(name: str, others: list[str]) -> Any:
    """sb3-contrib's policy of this name. ``others`` are the names that were tried first."""
    if name not in _CONTRIB_POLICIES:
        if "Mask" in name and ("Lstm" in name or "Recurrent" in name):
            raise ValueError(NOT_BOTH)
        raise ValueError(f"Policy {name} unknown. Choose from {', '.join([*others, *_CONTRIB_POLICIES])}.")
    package, class_name = _CONTRIB_POLICIES[name]
    with needs_extra("contrib"):
        return getattr(importlib.import_module(f"sb3_contrib.common.{package}.policies"), class_name)
