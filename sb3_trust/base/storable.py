"""Saving and loading."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv

from sb3_trust.arguments import without_foreign
from sb3_trust.base import storage
from sb3_trust.base.configured import Configured

Self = TypeVar("Self", bound="Storable")


class Storable(Configured):
    def _excluded_save_params(self) -> list[str]:
        # Other packages cannot take None for some of these, and our defaults restore it.
        unset = [name for name in ("clip_range",) if getattr(self, name, None) is None]
        return [*super()._excluded_save_params(), "_initial_weights", *unset]

    def save(
        self, path: storage.Path, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does. The file is replaced in one step, so a failed save leaves the earlier one whole."""
        self.sb3_trust_format, write = storage.FORMAT, super().save
        storage.write_whole(path, lambda target: write(target, exclude, include))

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Set the weights as SB3 does. The optimizer starts afresh if the given one is of another kind or size."""
        params = load_path_or_dict
        if not isinstance(params, dict):
            params = load_from_zip_file(params, device=device, load_data=False)[1]
        optimizer = self.policy.optimizer
        if "policy.optimizer" in params and (
            vars(self).pop("_warm_start", False) or not storage.fits(params["policy.optimizer"], optimizer)
        ):
            params = params | {"policy.optimizer": optimizer.state_dict() | {"state": {}}}
        super().set_parameters(params, exact_match, device)
        self._mark_untouched(False)

    @classmethod
    def load(
        cls: type[Self],
        path: storage.Path,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does: a zip of ours, of sb3-contrib's TRPO, or, as a warm start, of PPO, A2C and their kin."""
        saved = storage.Saved(path, custom_objects)
        changes, kwargs = saved.changes(cls), without_foreign(cls, kwargs)
        if "policy_kwargs" in changes:
            custom_objects = (custom_objects or {}) | {"policy_kwargs": changes.pop("policy_kwargs")}
        if "policy_kwargs" in kwargs and "share_features_extractor" in (stored := saved["policy_kwargs"]):
            # We may have added it to what the user passed.
            shared = {"share_features_extractor": stored["share_features_extractor"]}
            kwargs["policy_kwargs"] = shared | kwargs["policy_kwargs"]
        overrides = changes | kwargs | {"_loading": True}
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **overrides)
        for name in saved.leftovers(cls):
            vars(model).pop(name, None)
        return model
