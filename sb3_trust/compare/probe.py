"""Runs in a fresh process, to see which files a piece of the user's code needs and how an environment behaves."""

import hashlib
import os
import pathlib
import pickle
import random
import site
import sys
import sysconfig
import traceback
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_trust.collect.masks import MaskChecker
from sb3_trust.hybrid.layout import ActionLayout, is_hybrid, only

STEPS = 64
SEED = 1_234_567


def is_users(file: str | None) -> bool:
    """Whether it is a file outside Python, its installed packages and the operating system's own folders."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += ["/proc", "/sys", "/etc", "/usr/lib", "/usr/share"]
    if not file or not os.path.isfile(file):
        return False
    return not any(pathlib.Path(file).resolve().is_relative_to(os.path.realpath(folder)) for folder in folders)


def inspect(payload: bytes, play: bool) -> dict[str, Any]:
    """Unpickle ``payload``. With ``play`` it is a factory, whose environment is made and played twice.

    :return: The ``modules`` involved and their files, the ``data`` files that were read, and a digest of the
        ``behaviour``, which is None unless a seed decides it.
    """
    reads: set[tuple[str, str | None]] = set()
    written: set[str] = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                written.add(path)
            elif not path.endswith((".py", ".pyc")):
                reads.add((path, _module_being_imported()))

    sys.addaudithook(note)
    factory, classes, traces = pickle.loads(payload), set(), set()
    for _ in range(2 if play else 0):
        random.seed(SEED)
        np.random.seed(SEED)
        with factory() as env:
            classes |= {base.__module__ for base in type(env.unwrapped).__mro__}
            traces.add(_play(env))
    # The environment's own class counts even if it is installed: a reinstall need not change its version.
    files = {name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if module is not None}
    ours = ("__main__", "sb3_trust")
    modules = {name: file for name, file in files.items() if file and name.split(".")[0] not in ours}
    own = {name for name in classes if name.split(".")[0] not in {*sys.stdlib_module_names, "gymnasium"}}
    # What a library reads as it is imported, such as matplotlib's list of fonts, is not the user's data.
    read = {path for path, importer in list(reads) if importer is None or is_users(importer)} - written
    return {
        "modules": {name: file for name, file in modules.items() if name in own or is_users(file)},
        "packages": sorted({name.split(".")[0] for name in modules}),
        "data": sorted(filter(is_users, read)),
        "behaviour": traces.pop() if len(traces) == 1 else None,
    }


def _module_being_imported() -> str | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>")
    return next((frame.f_code.co_filename for frame in frames if frame.f_globals.get("__name__") != "__main__"), None)


def _play(env: gym.Env) -> str:
    trace = hashlib.sha256(repr((env.observation_space, env.action_space)).split(" at 0x")[0].encode())
    env.action_space.seed(SEED)
    try:
        env.reset(seed=SEED)
        for _ in range(STEPS):
            observation, reward, terminated, truncated, _ = env.step(_legal_action(env))
            seen: list[Any] = [spaces.flatten(env.observation_space, observation), reward, terminated, truncated]
            trace.update(np.hstack(seen).astype(np.float32).tobytes())
            if terminated or truncated:
                env.reset()
    except Exception as error:  # A run that meets the same error will report it. A run need not meet it.
        trace.update(type(error).__name__.encode())
    return trace.hexdigest()[:12]


def _legal_action(env: gym.Env) -> Any:
    space = env.action_space
    if not env.has_wrapper_attr("action_masks"):
        return space.sample()
    if is_hybrid(space):
        layout, legal = ActionLayout(space), MaskChecker(space)(env.get_wrapper_attr("action_masks")(), "in a probe")
        row = space.np_random.uniform(-1, 1, (1, len(layout.sizes) + layout.n_continuous))
        for choice, options in enumerate(np.split(legal[0], np.cumsum(layout.sizes)[:-1])):
            row[0, choice] = space.np_random.choice(np.flatnonzero(options))
        return only(layout.each(row))
    mask = np.asarray(env.get_wrapper_attr("action_masks")(), np.int8).ravel()
    if isinstance(space, spaces.MultiDiscrete):
        return space.sample(tuple(np.split(mask, np.cumsum(space.nvec)[:-1])))
    if isinstance(space, spaces.MultiBinary):
        return mask[1::2].reshape(space.shape)
    return space.sample(mask) if isinstance(space, spaces.Discrete) else space.sample()
