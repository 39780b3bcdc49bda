"""Every default that depends on the task, as two presets: ours, and the one that ``textbook=True`` chooses."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium import spaces
from torch import nn


class Task(NamedTuple):
    """What defaults may depend on."""

    observation_space: spaces.Space
    action_space: spaces.Space
    n_envs: int
    has_images: bool
    given: dict[str, Any]
    """The arguments that the class takes, as the user gave them."""


class Preset(NamedTuple):
    arguments: Callable[[Task], dict[str, Any]]
    """Values for the arguments left at None. Each class takes those that it has."""
    radius: Callable[[spaces.Space, int], float]
    """``target_kl``, after this many updates of the run."""
    own_critic: bool
    """Whether the critic gets an extractor of its own, where an extractor has weights."""
    fitted_exploration: bool
    """Whether a Gaussian policy starts with noise that suits the actions' unit."""
    is_patient: bool
    """Whether the actor stays put while the rewards say nothing, and waits for a critic that knows less than it."""
    adam_betas: tuple[float, float] | None
    """An update takes few minibatch steps, and with Adam's usual β₁ many of them would follow the last rollout."""


class _Tuning(NamedTuple):
    target_kl: float
    cg_damping: float
    momentum: float
    gamma: float = 0.995
    gae_lambda: float = 0.96


def _tuning(action_space: spaces.Space) -> _Tuning:
    """The more action dimensions, the noisier the gradient, and the smoother the steps and shorter the horizon."""
    if not isinstance(action_space, spaces.Box):
        return _Tuning(target_kl=0.015, cg_damping=0.1, momentum=0.55, gae_lambda=0.98)
    dimensions = spaces.flatdim(action_space)
    if dimensions == 1:
        return _Tuning(target_kl=0.03, cg_damping=0.1, momentum=0.4)
    if dimensions <= 3:
        return _Tuning(target_kl=0.025, cg_damping=0.3, momentum=0.4)
    many = _Tuning(target_kl=0.025, cg_damping=0.5, momentum=0.55)
    return many if dimensions <= 6 else many._replace(gamma=0.99, gae_lambda=0.92)


def _our_arguments(task: Task) -> dict[str, Any]:
    n_steps, tuning = max(1024 // task.n_envs, 32), _tuning(task.action_space)
    size = (task.given["n_steps"] or n_steps) * task.n_envs
    if task.has_images:
        fisher_samples = min(max(3_000_000 // spaces.flatdim(task.observation_space), 64), 256)
    else:
        fisher_samples = min(max(math.ceil(size / 2), 256), 2048)
    return {
        "learning_rate": 5e-4 if task.has_images else 3e-3,
        "n_steps": n_steps,
        "batch_size": min(max(size // 4, 16), 256),
        "gamma": tuning.gamma,
        "gae_lambda": tuning.gae_lambda,
        "standardize": True,
        "n_critic_rollouts": 0 if task.has_images or task.given.get("clip_range_vf") else 8,
        "n_actor_rollouts": 1,
        "max_kl_factor": 3.0,
        "cg_max_steps": 6,
        "cg_damping": tuning.cg_damping,
        "sub_sampling_factor": math.ceil(size / fisher_samples),
        "n_critic_updates": 3 if task.has_images else 4,
        "momentum": tuning.momentum,
        "n_epochs": 4 if task.has_images else 6,
        "max_ratio": 1.5 if task.given.get("clip_range") is None else math.inf,
    }


def _textbook_arguments(task: Task) -> dict[str, Any]:
    return {
        "learning_rate": 3e-4 if "n_epochs" in task.given else 1e-3,  # PPO's, or that of a critic alone.
        "n_steps": 2048,
        "batch_size": 64,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "standardize": False,
        "n_critic_rollouts": 0,
        "n_actor_rollouts": 1,
        "max_kl_factor": math.inf,
        "cg_max_steps": 10,
        "cg_damping": 0.1,
        "sub_sampling_factor": 1,
        "n_critic_updates": 10,
        "momentum": 0.0,
        "n_epochs": 10,
        "max_ratio": math.inf,
    }


OURS = Preset(
    _our_arguments,
    radius=lambda action_space, updates: _tuning(action_space).target_kl / min(1 + updates / 200, 10),
    own_critic=True,
    fitted_exploration=True,
    is_patient=True,
    adam_betas=(0.7, 0.999),
)
TEXTBOOK = Preset(
    _textbook_arguments,
    radius=lambda action_space, updates: 0.01,
    own_critic=False,
    fitted_exploration=False,
    is_patient=False,
    adam_betas=None,
)


def preset(textbook: bool) -> Preset:
    return TEXTBOOK if textbook else OURS


def _work(policy: nn.Module) -> float:
    """About how many multiplications one sample takes. A convolution uses each weight at many positions."""
    parameters = [parameter for parameter in policy.parameters() if not nn.parameter.is_lazy(parameter)]
    return sum(parameter.numel() * (50 if parameter.dim() > 2 else 1) for parameter in parameters)


def is_small(policy: nn.Module) -> bool:
    """Whether an update runs about as fast on one thread as on several."""
    return _work(policy) < 250_000


def suits_gpu(policy: nn.Module, n_envs: int) -> bool:
    """Whether ``device="auto"`` should take a GPU. It pays a fixed price for each call, so steps must be large."""
    return _work(policy) * n_envs > 5_000_000
