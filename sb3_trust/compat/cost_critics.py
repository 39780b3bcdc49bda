"""A cost's critic is the critic of a second stock policy, so that it is scaled and fitted like the reward's."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust.compat.building import tune_optimizer
from sb3_trust.compat.critic_widths import TakeEitherWidth


def build_cost_critic(model: Any, saved: dict[str, Any] | None) -> Any:
    """With the layers of the model's own critic, less any LSTM. Its actor is a frozen stub."""
    own = model.policy
    layers = getattr(own, "net_arch", [64, 64])
    critic = ActorCriticPolicy(
        model.observation_space,
        spaces.Discrete(1),
        model.lr_schedule,
        net_arch={"pi": [], "vf": layers.get("vf", []) if isinstance(layers, dict) else layers},
        activation_fn=getattr(own, "activation_fn", th.nn.Tanh),
        features_extractor_class=own.features_extractor_class,
        features_extractor_kwargs=own.features_extractor_kwargs,
        normalize_images=own.normalize_images,
        share_features_extractor=False,
    ).to(model.device)
    for unused in (critic.action_net, critic.pi_features_extractor):
        unused.requires_grad_(False)
    critic.set_training_mode(False)
    tune_optimizer(critic.optimizer, own.optimizer.param_groups[0].get("betas"))
    if saved:
        critic.register_load_state_dict_pre_hook(TakeEitherWidth({}))  # The model's own may have changed since.
        critic.load_state_dict(saved["weights"])
        critic.optimizer.load_state_dict(saved["optimizer"])
    return critic


def saved_state(critic: Any) -> dict[str, Any]:
    """On the CPU, so that it loads anywhere."""

    def on_cpu(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: on_cpu(value) for key, value in item.items()}
        return item.to("cpu", copy=True) if th.is_tensor(item) else item

    return on_cpu({"weights": critic.state_dict(), "optimizer": critic.optimizer.state_dict()})
