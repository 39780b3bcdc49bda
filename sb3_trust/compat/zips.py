"""Zips: ours, and those of the algorithms that people come from."""

import base64
import io
import json
import os
import pathlib
import re
import sysconfig
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.save_util import json_to_data, open_path

from sb3_trust.arguments import FOREIGN, arguments, warn
from sb3_trust.files import write_whole

FORMAT = 2
FORMAT_KEY = "sb3_trust_format"
_NAMES_KEY = "_argument_names"

Path = str | pathlib.Path | io.BufferedIOBase

_TASK = {"policy", "env", "device", "gamma", "use_sde", "sde_sample_freq", "policy_kwargs", "seed"}
_TASK |= {"cost_limit", "reference_policy", "reference_kl", "objective_terms"}
_REPORTING = {"verbose", "tensorboard_log", "stats_window_size"}
_BUFFER = {"rollout_buffer_class", "rollout_buffer_kwargs"}


def stamp(cls: type) -> dict[str, Any]:
    """The attributes that mark a zip as written by ``cls``, for ``Saved`` to read."""
    return {FORMAT_KEY: FORMAT, _NAMES_KEY: list(arguments(cls))}


def write_zip(path: Path, write: Callable[[Any], None]) -> None:
    """Write to where SB3 would. A stream, a folder or a device cannot be replaced, and is left to it."""
    if not isinstance(path, str | os.PathLike):
        return write(path)
    target = pathlib.Path(path if pathlib.Path(path).suffix else f"{os.fspath(path)}.zip")
    return write(target) if target.exists() and not target.is_file() else write_whole(target, write)


class Saved:
    """The attributes in a zip, and what must change for a class of ours to go on from them."""

    def __init__(self, path: Path, custom_objects: dict[str, Any] | None) -> None:
        file = open_path(path, "r", suffix="zip")
        try:
            with zipfile.ZipFile(file) as archive:
                self._raw: dict[str, Any] = json.loads(archive.read("data"))
                system = archive.read("system_info.txt") if "system_info.txt" in archive.namelist() else b""
        except (zipfile.BadZipFile, KeyError) as error:
            raise ValueError(f"Error: the file {path} wasn't a zip-file of an SB3 model") from error
        finally:
            if file is not path:
                file.close()
        self._custom = custom_objects or {}
        found = re.search(rb"Python: (\d+\.\d+)", system)
        self._python = found[1].decode() if found else "of an unknown version"
        is_foreign = self._python != sysconfig.get_python_version()
        self._foreign_code = {name for name, entry in self._raw.items() if is_foreign and _holds_bytecode(entry)}
        version = self._raw.get(FORMAT_KEY, FORMAT)
        if not isinstance(version, int) or version > FORMAT:
            raise ValueError(f"{path} has format version {version}; this sb3_trust reads up to {FORMAT}. Upgrade it.")
        if "gae_lambda" not in self._raw and "replay_buffer_class" in self._raw:
            raise ValueError(f"{path} holds an off-policy model. Only actor-critic zips can be loaded.")

    def _refuse_foreign_code(self, names: set[str]) -> None:
        """Another Python's bytecode unpickles without complaint, and crashes the process when it is called."""
        if missing := sorted((names & self._foreign_code) - self._custom.keys()):
            again = ", ".join(f"{name!r}: ..." for name in missing)
            raise ValueError(
                f"This zip holds code that Python {self._python} compiled, which Python "
                f"{sysconfig.get_python_version()} cannot run: a lambda, or a function or class of the script that "
                f"saved it. Pass the same values again, with load(..., custom_objects={{{again}}})."
            )

    def __getitem__(self, name: str) -> Any:
        self._refuse_foreign_code({name})
        return json_to_data(json.dumps({name: self._raw.get(name)}), self._custom).get(name)

    def for_load(self, cls: type, n_envs: int | None, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The ``custom_objects`` and the attributes that SB3's ``load`` needs, given the user's ``kwargs``."""
        self._custom = {name: kwargs[name] for name in self._foreign_code & kwargs.keys()} | self._custom
        changes = self._changes(cls)
        unused = self._foreign_code & {"lr_schedule", *changes, *self.leftovers(cls)}
        self._refuse_foreign_code(self._foreign_code - unused)
        custom: dict[str, Any] = dict.fromkeys(unused) | self._custom
        if "policy_kwargs" in changes:
            custom["policy_kwargs"] = changes.pop("policy_kwargs")
        for given in (kwargs, custom):
            if "policy_kwargs" in given:
                given["policy_kwargs"] = self._added() | given["policy_kwargs"]
        chosen = {name: x for name, x in (self["_chosen"] or {}).items() if name not in kwargs and name not in custom}
        return custom, self._stale_defaults(n_envs, kwargs) | changes | {"_chosen": chosen} | kwargs

    def _added(self) -> dict[str, Any]:
        """The saved entries that we may have added to the user's ``policy_kwargs``.

        SB3 writes plain values beside a pickled dict, so they are read even when the extractor's class cannot be.
        """
        saved = self._raw.get("policy_kwargs", {})
        return {name: saved[name] for name in ("share_features_extractor", "net_arch") if name in saved}

    def is_warm_start(self, cls: type) -> bool:
        """Whether another method wrote it. No zip names its algorithm, so we go by the attributes that it has."""
        natural = "cg_max_steps" in arguments(cls)
        return ("cg_max_steps" in self._raw) != natural or not (natural or FORMAT_KEY in self._raw)

    def _changes(self, cls: type) -> dict[str, Any]:
        """Attributes to set over the saved ones."""
        migrated = self._from_format_1() if self._raw.get(FORMAT_KEY) == 1 else {}
        if not self.is_warm_start(cls):
            return migrated if FORMAT_KEY in self._raw else self._from_contrib_trpo()
        table = arguments(cls)
        changes = {name: table[name].default for name in table.keys() - _TASK - _REPORTING - _BUFFER}
        kwargs = self["policy_kwargs"] or {}
        if "n_epochs" not in self._raw and getattr(kwargs.get("optimizer_class"), "__name__", "") == "RMSprop":
            changes["policy_kwargs"] = {key: value for key, value in kwargs.items() if not key.startswith("optimizer_")}
        given = {name: self._custom[name] for name in changes if name in self._custom}
        return migrated | changes | given | {"_n_rollouts": 0, "_velocity": None, "_saved_radius": None}

    def _from_format_1(self) -> dict[str, Any]:
        """Its running moments become the first entry in the windows of recent rollouts. It had no replay."""
        old = self["_statistics"] or {}
        windows = {name: np.array([[x.mean, np.sqrt(x.var)]]) for name, x in old.items() if name != "quietest"}
        new: dict[str, Any] = {"started": True} if old else {}
        if "features" in windows:
            new["inputs"] = [{"window": windows["features"]}]
        if "returns" in windows:
            new["returns"] = {"window": windows["returns"]}
        space = self["action_space"]
        radius = (0.03 if spaces.flatdim(space) == 1 else 0.025) if isinstance(space, spaces.Box) else 0.015
        return {"_statistics": new, "_saved_radius": radius, "n_critic_rollouts": 0, "n_actor_rollouts": 1}

    def _stale_defaults(self, n_envs: int | None, kwargs: dict[str, Any]) -> dict[str, None]:
        """What we chose, and the user left alone, is chosen again if what it was chosen for has changed."""
        given = self._custom | kwargs
        if n_envs in (None, self["n_envs"]) and not given.keys() & {
            "textbook",
            "n_steps",
            "clip_range",
            "n_critic_rollouts",
        }:
            return {}
        chosen = self["_chosen"] or {}
        if self._raw.get(FORMAT_KEY) == 1 and "textbook" not in given:  # It keeps all that does not follow a size.
            chosen = {
                x: chosen[x] for x in ("n_steps", "batch_size", "sub_sampling_factor", "max_ratio") if x in chosen
            }
        return {name: None for name, value in chosen.items() if name not in self._custom and self[name] == value}

    def _from_contrib_trpo(self) -> dict[str, Any]:
        """It averages the KL over Box and MultiBinary dimensions, and counts the damping in the step's length."""
        space = self["action_space"]
        count = get_action_dim(space) if isinstance(space, spaces.Box | spaces.MultiBinary) else 1
        scaled = {name: count * self[name] for name in ("target_kl", "cg_damping") if name not in self._custom}
        return scaled | {"textbook": True, "damped_step": True}

    def leftovers(self, cls: type) -> set[str]:
        """Saved settings of another algorithm, which would mislead if they stayed on the model."""
        others = {*FOREIGN, *self._raw.get(_NAMES_KEY, ())}
        return others - arguments(cls).keys() - {"vf_coef", "max_grad_norm"}


def _holds_bytecode(entry: Any) -> bool:
    return isinstance(entry, dict) and b"CodeType" in base64.b64decode(entry.get(":serialized:", ""))


def fitted_parameters(params: dict[str, Any], policy: Any) -> dict[str, Any]:
    """``params`` as ``policy`` can take them. Its optimizer starts afresh if theirs is of another kind or size."""
    if "policy.optimizer" in params and not _optimizer_fits(params["policy.optimizer"], policy.optimizer):
        params = params | {"policy.optimizer": policy.optimizer.state_dict() | {"state": {}}}
    if "policy" in params and getattr(policy, "share_features_extractor", False):
        params = params | {"policy": _with_actors_extractor(params["policy"])}
    return params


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


def _optimizer_fits(saved: dict[str, Any], optimizer: Any) -> bool:
    """Whether a saved optimizer is of the same kind as ``optimizer``, over as many parameters."""
    groups = saved.get("param_groups", [])
    return len(groups) == len(optimizer.param_groups) and all(
        len(old["params"]) == len(new["params"])
        and all((key in old) == (key in new) for key in ("betas", "alpha", "momentum"))
        for old, new in zip(groups, optimizer.param_groups, strict=True)
    )
