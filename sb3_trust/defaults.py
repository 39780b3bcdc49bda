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
    is_recurrent: bool
    given: dict[str, Any]
    """The arguments that the class takes, as the user gave them."""


class Preset(NamedTuple):
    arguments: Callable[[Task], dict[str, Any]]
    """Values for the arguments left at None. Each class takes those that it has."""
    radius: Callable[[int, int, bool, bool], float]
    """``target_kl``, given a rollout's samples, the updates so far, and whether there are minibatches and a replay."""
    horizon: Callable[[float | None, bool], dict[str, float]] | None
    """``gamma`` and ``gae_lambda``, given an episode's mean length (None with no replay), and whether any terminate."""
    noise_pull: float
    """How hard a Gaussian policy's noise is pulled back to where it began, at the start of a run."""
    own_critic: bool
    """Whether the critic gets an extractor of its own, where a small extractor has weights."""
    fitted_exploration: bool
    """Whether a Gaussian policy starts with noise that suits the actions' unit."""
    is_patient: bool
    """Whether the actor stays put while the rewards say nothing, and waits for a critic that knows less than it."""
    adam_betas: tuple[float, float] | None
    """An update takes few minibatch steps, and with Adam's usual β₁ many of them would follow the last rollout."""


ROLLOUT = 1024
"""The samples in a rollout."""
MANY_ENVS = 64
"""From this many environments on, new samples are taken to be cheaper than going over old ones again."""
CRITIC_EPOCHS = 12
MINIBATCH_RADIUS = 0.03


def _action_count(space: spaces.Space) -> int:
    """The independent choices in one action."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_action_count, space.values() if isinstance(space, spaces.Dict) else space))
    return math.prod(space.shape or ())


def _our_horizon(episode_length: float | None, can_terminate: bool = False) -> dict[str, float]:
    """Look as far ahead as an episode lasts. A critic that is fitted on a replay is good enough for a low λ.

    A termination forfeits a whole horizon's rewards. At a long one, a few such steps would drown out all the others.
    """
    if episode_length is None:
        return {"gamma": 0.99, "gae_lambda": 0.95}
    return {"gamma": 1 - 1 / min(max(episode_length, 100), 250 if can_terminate else 1000), "gae_lambda": 0.85}


def fading(updates: int) -> float:
    """From 1 down to a tenth, as a run goes on."""
    return 1 / min(1 + updates / 400, 10)


def entropy_hold(share: float, updates: int, action_space: spaces.Space) -> float:
    """The weight of the entropy of discrete actions, when it is this share of the most that it could be.

    An action that is no longer drawn cannot be found to be good later. A constant bonus costs precision instead.
    """
    shortfall = min(max((0.45 - share) / 0.15, 0), 1)
    return 0.06 * shortfall * fading(updates) / math.sqrt(_action_count(action_space))


def _our_radius(samples: int, updates: int, minibatches: bool, replays: bool) -> float:
    """A larger rollout gives a surer direction, and a policy that has come far needs finer steps.

    Minibatch steps spend part of their KL on noise, and get twice as much. So do the first steps on a replay,
    whose direction is sure enough that only their length holds learning back.
    """
    base = MINIBATCH_RADIUS if minibatches else 0.015 * (1 + replays * 0.5 ** (updates / 100))
    return base * min(max(math.sqrt(samples / 512), 1), 3) * fading(updates)


def _our_arguments(task: Task) -> dict[str, Any]:
    # Replaying images costs too many passes through a CNN, and an LSTM's old states no longer suit its weights.
    can_replay = not (task.has_images or task.is_recurrent or task.given.get("clip_range_vf"))
    many, asked = task.n_envs >= MANY_ENVS, task.given["n_critic_rollouts"]
    replays = can_replay and not many if asked is None else bool(asked) and not task.is_recurrent
    n_steps = max(ROLLOUT // task.n_envs, 16 if replays else 32)
    size = (task.given["n_steps"] or n_steps) * task.n_envs
    quick_cnn, layerwise = task.has_images and not task.is_recurrent, task.given.get("layerwise")
    if layerwise is None:
        layerwise = quick_cnn and task.given.get("cg_max_steps") is None
    fisher_samples = min(max(size // 8, 128), 512) if task.has_images else min(max(size // 4, 512), 2048)
    # Adam moves every weight about as far, so a layer with more inputs needs a lower rate.
    image_rate = 1e-3 * min(1000 / spaces.flatdim(task.observation_space), 1) ** 0.25 if task.has_images else 0
    horizon = _our_horizon(0 if replays else None) | ({"gae_lambda": 0.9} if quick_cnn and not replays else {})
    return horizon | {
        "learning_rate": image_rate or 2.5e-3,
        "n_steps": n_steps,
        # A quarter of a small rollout. A large one gets both more and larger minibatches.
        "batch_size": max(
            min(size // 4, round(math.sqrt(size * ROLLOUT / (16 if replays else 64 if quick_cnn else 8)))), 16
        ),
        "ent_coef": 0.0,
        "standardize": True,
        "n_critic_rollouts": 8 if replays else 0,
        "n_actor_rollouts": 3,
        "max_kl_factor": 3.0,
        "cg_max_steps": 8 if replays else 6,
        "layerwise": layerwise,
        # The Fisher matrix is a sum over the choices.
        "cg_damping": 0.06 * _action_count(task.action_space),
        "sub_sampling_factor": math.ceil(size / fisher_samples),
        "n_critic_updates": CRITIC_EPOCHS if replays else 3 if task.has_images or many else 4,
        "momentum": 0.0,
        "n_epochs": 2 if quick_cnn else 4 if task.has_images else 6,
        "max_ratio": 1.5 if task.given.get("clip_range") is None else math.inf,
    }


def _textbook_arguments(task: Task) -> dict[str, Any]:
    return {
        "learning_rate": 3e-4 if "n_epochs" in task.given else 1e-3,  # PPO's, or that of a critic alone.
        "n_steps": 2048,
        "batch_size": 64,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "ent_coef": 0.0,
        "standardize": False,
        "n_critic_rollouts": 0,
        "n_actor_rollouts": 1,
        "max_kl_factor": math.inf,
        "cg_max_steps": 10,
        "layerwise": False,
        "cg_damping": 0.1,
        "sub_sampling_factor": 1,
        "n_critic_updates": 10,
        "momentum": 0.0,
        "n_epochs": 10,
        "max_ratio": math.inf,
    }


OURS = Preset(
    _our_arguments,
    _our_radius,
    _our_horizon,
    noise_pull=0.03,
    own_critic=True,
    fitted_exploration=True,
    is_patient=True,
    adam_betas=(0.85, 0.999),
)
TEXTBOOK = Preset(
    _textbook_arguments,
    radius=lambda samples, updates, minibatches, replays: 0.01,
    horizon=None,
    noise_pull=0.0,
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
