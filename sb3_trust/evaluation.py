"""SB3's evaluation, which carries LSTM states, with action masks and Gymnasium's vector environments added."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_trust.collect.masks import MaskChecker
from sb3_trust.compat.kinds import check_masking, kind_of
from sb3_trust.vector.adapter import as_vec_env


class _Masked:
    """Stands for a model, and gives its ``predict`` the present masks of an environment."""

    def __init__(self, model: Any, env: VecEnv) -> None:
        self._model, self._env, self._checker = model, env, MaskChecker(env.action_space)
        self._predict = model.predict

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._predict(*args, **kwargs, action_masks=self._checker.read(self._env, "in evaluation"))


def with_masks(model: Any, env: VecEnv) -> Any:
    """The model or policy, made to obey the masks of ``env`` if it is a Maskable one."""
    kind = kind_of(type(getattr(model, "policy", model)))
    if not kind.masked or isinstance(model, _Masked):
        return model
    check_masking(kind, env)
    return _Masked(model, env)


def evaluate_policy(
    model: Any, env: gym.Env | gym.vector.VectorEnv | VecEnv, *args: Any, use_masking: bool = True, **kwargs: Any
) -> Any:
    """SB3's ``evaluate_policy``, with its arguments and results, for every kind of policy and environment.

    :param use_masking: False ignores the environment's action masks.
    """
    given = as_vec_env(env)
    vec_env = given if isinstance(given, VecEnv) else DummyVecEnv([lambda: given])
    return evaluation.evaluate_policy(with_masks(model, vec_env) if use_masking else model, vec_env, *args, **kwargs)


class EvalCallback(callbacks.EvalCallback):
    """SB3's ``EvalCallback``, with its arguments, for every kind of policy and environment.

    :param use_masking: False ignores the environment's action masks.
    """

    reads_no_step = True

    def __init__(
        self, eval_env: gym.Env | gym.vector.VectorEnv | VecEnv, *args: Any, use_masking: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(as_vec_env(eval_env), *args, **kwargs)
        self.use_masking = use_masking

    def _init_callback(self) -> None:
        super()._init_callback()
        self._player = with_masks(self.model, self.eval_env) if self.use_masking else self.model

    def _on_step(self) -> bool:
        model, self.model = self.model, self._player
        try:
            return super()._on_step()
        finally:
            self.model = model
