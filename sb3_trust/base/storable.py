"""Saving and loading."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv

from sb3_trust.arguments import warn, without_foreign
from sb3_trust.base import zips
from sb3_trust.base.configured import Configured

Self = TypeVar("Self", bound="Storable")


class Storable(Configured):
    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_initial_weights"]

    def save(self, path: zips.Path, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does. The file is replaced in one step, so a failed save leaves the earlier one whole."""
        vars(self).update(zips.stamp(type(self)))
        write = super().save
        zips.write_zip(path, lambda target: write(target, exclude, include))

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Set the weights as SB3 does. The optimizer starts afresh if the given one is of another kind or size."""
        params = load_path_or_dict
        if not isinstance(params, dict):
            params = load_from_zip_file(params, device=device, load_data=False)[1]
        optimizer = self.policy.optimizer
        if "policy.optimizer" in params and (
            vars(self).pop("_warm_start", False) or not zips.optimizer_fits(params["policy.optimizer"], optimizer)
        ):
            params = params | {"policy.optimizer": optimizer.state_dict() | {"state": {}}}
        if "policy" in params and getattr(self.policy, "share_features_extractor", False):
            params = params | {"policy": _with_actors_extractor(params["policy"])}
        super().set_parameters(params, exact_match, device)
        self._mark_untouched(False)

    @classmethod
    def load(
        cls: type[Self],
        path: zips.Path,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does: a zip of ours, of sb3-contrib's TRPO, or, as a warm start, of PPO, A2C and their kin."""
        saved = zips.Saved(path, custom_objects)
        changes, kwargs = saved.changes(cls), without_foreign(cls, kwargs)
        custom_objects = dict(custom_objects or {})
        if "policy_kwargs" in changes:
            custom_objects["policy_kwargs"] = changes.pop("policy_kwargs")
        for given in (kwargs, custom_objects):
            if "policy_kwargs" in given:
                given["policy_kwargs"] = saved.sharing() | given["policy_kwargs"]
        stale = saved.stale_defaults(None if env is None else getattr(env, "num_envs", 1), kwargs)
        overrides = stale | changes | kwargs | {"_loading": True}
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **overrides)
        for name in saved.leftovers(cls):
            vars(model).pop(name, None)
        return model


def _with_actors_extractor(state: dict[str, Any]) -> dict[str, Any]:
    """For a policy with one extractor: loaded as it is, the critic's would overwrite the actor's."""
    twins: dict[str, Any] = {
        name: state.get(f"pi{name[2:]}") for name in state if name.startswith("vf_features_extractor.")
    }
    twins = {name: x for name, x in twins.items() if isinstance(x, th.Tensor) and not x.is_sparse}
    if all(th.equal(state[name], twin) for name, twin in twins.items()):
        return state
    warn("These weights have a features extractor for the critic too. This policy shares one, and takes the actor's.")
    return state | twins
