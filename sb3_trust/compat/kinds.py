"""The kinds of policy: plain, masked, recurrent, or both. sb3-contrib is imported only for policies that need it."""

import importlib
from typing import Any, NamedTuple

from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_trust.arguments import warn
from sb3_trust.compat.stock import inherits
from sb3_trust.extras import needs_extra
from sb3_trust.vector.adapter import GymnasiumVecEnv, innermost

_MASKABLE, _RECURRENT = (f"sb3_contrib.common.{package}.policies" for package in ("maskable", "recurrent"))
_CONTRIB_POLICIES = {
    "MaskableMlpPolicy": (_MASKABLE, "MaskableActorCriticPolicy"),
    "MaskableCnnPolicy": (_MASKABLE, "MaskableActorCriticCnnPolicy"),
    "MaskableMultiInputPolicy": (_MASKABLE, "MaskableMultiInputActorCriticPolicy"),
    "MlpLstmPolicy": (_RECURRENT, "RecurrentActorCriticPolicy"),
    "CnnLstmPolicy": (_RECURRENT, "RecurrentActorCriticCnnPolicy"),
    "MultiInputLstmPolicy": (_RECURRENT, "RecurrentMultiInputActorCriticPolicy"),
    "MaskableMlpLstmPolicy": ("sb3_trust.policies", "MaskableRecurrentActorCriticPolicy"),
    "MaskableCnnLstmPolicy": ("sb3_trust.policies", "MaskableRecurrentActorCriticCnnPolicy"),
    "MaskableMultiInputLstmPolicy": ("sb3_trust.policies", "MaskableRecurrentMultiInputActorCriticPolicy"),
}


class Kind(NamedTuple):
    masked: bool
    recurrent: bool


def kind_of(policy_class: type) -> Kind:
    masked, recurrent, both = (
        inherits(policy_class, f"{name}ActorCriticPolicy") for name in ("Maskable", "Recurrent", "MaskableRecurrent")
    )
    if masked and recurrent:
        raise ValueError(
            f"{policy_class.__name__} inherits from both a Maskable and a Recurrent policy of sb3-contrib. For masks "
            "with memory, subclass sb3_trust.policies.MaskableRecurrentActorCriticPolicy."
        )
    return Kind(masked or both, recurrent)


def check_masking(kind: Kind, env: VecEnv) -> None:
    """The policy and the environment should agree on whether there are action masks."""
    if kind.masked:
        if not env.has_attr("action_masks"):
            raise ValueError(
                "Environment does not support action masking: a Maskable policy needs an action_masks() method. "
                "Add one, or wrap the environment in sb3_contrib's ActionMasker."
            )
    # Other VecEnvs often answer for any attribute, or for none.
    elif isinstance(innermost(env), DummyVecEnv | SubprocVecEnv | GymnasiumVecEnv) and env.has_attr("action_masks"):
        warn(
            f"The environment has action masks, which only a policy such as MaskableMlp{'Lstm' * kind.recurrent}Policy "
            "obeys. To ignore this environment's masks, call learn(..., use_masking=False)."
        )


def contrib_policy(name: str, others: list[str]) -> Any:
    """The policy of this name, which needs sb3-contrib. ``others`` are the names that were tried first."""
    if name not in _CONTRIB_POLICIES:
        raise ValueError(f"Policy {name} unknown. Choose from {', '.join([*others, *_CONTRIB_POLICIES])}.")
    module, class_name = _CONTRIB_POLICIES[name]
    with needs_extra("contrib"):
        return getattr(importlib.import_module(module), class_name)
