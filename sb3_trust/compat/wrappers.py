"""What the wrappers of a VecEnv do to observations and actions."""

from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.vec_env import VecEnvWrapper, VecTransposeImage

from sb3_trust.compat.stock import is_stock


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


def passes_actions_on(env: Any) -> bool:
    """Whether no wrapper looks at the actions."""
    return all(is_stock(each, "step", "step_async") for each in _wrappers(env))


def transposed_images(env: Any) -> list[str | None]:
    """The keys of the images whose channels a wrapper moves from last to first. None is the whole observation."""
    moving = (each for each in _wrappers(env) if isinstance(each, VecTransposeImage) and not each.skip)
    return [key for each in moving for key in vars(each).get("image_space_keys", [None])]
