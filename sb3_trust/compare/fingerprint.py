"""What a run's result depends on besides its settings: source files, data files, behaviour and versions.

A fingerprint maps a phrase, such as "the source of mine", to a digest. The phrase goes into messages as it is.
"""

import ast
import functools
import hashlib
import os
import pathlib
import sys
from importlib import metadata
from typing import Any, NamedTuple

import sb3_trust
from sb3_trust.compare import pool, probe
from sb3_trust.compare.checks import CompareError
from sb3_trust.compare.describe import Hasher
from sb3_trust.compare.records import OUR_SOURCE

_ALWAYS = {"stable_baselines3", "torch", "gymnasium", "numpy"}
_SIMULATORS = {"mujoco", "dm_control", "ale_py"}


class Fingerprint(NamedTuple):
    parts: dict[str, str]
    packages: set[str]
    files: dict[str, str]
    """The digest of each source file's bytes, by path, for a run to check that none was edited while it waited."""


def of_environments(factories: list[Any], jobs: int) -> list[Fingerprint]:
    outcomes = _probed(factories, play=True, jobs=jobs)
    # An environment that crashes under random actions may still train. Its source files can be had without playing.
    return [
        _of_probe(_probed([factory], play=False)[0] if outcome.error else outcome)
        for factory, outcome in zip(factories, outcomes, strict=True)
    ]


def of_algorithm(algorithm: Any, kwargs: dict[str, Any]) -> Fingerprint:
    modules = {str(name) for name in Hasher((algorithm, kwargs)).modules} - {"__main__"}
    packages = {name.split(".")[0] for name in modules}
    found = Fingerprint({}, set(), {})
    foreign = [sys.modules.get(name) for name in modules if name.split(".")[0] != "sb3_trust"]
    if any(probe.is_users(getattr(module, "__file__", None)) for module in foreign):
        found = _of_probe(_probed([(algorithm, kwargs)], play=False)[0])
    for name, value in kwargs.items():
        if isinstance(value, str | os.PathLike) and os.path.isfile(value):
            found.parts[f"the file given as {name}"] = file_digest(os.fspath(value))
    if "sb3_trust" in packages:
        root = pathlib.Path(sb3_trust.__file__).parent
        tools = ("compare", "zoo", "__main__.py")
        ours = [str(path) for path in sorted(root.rglob("*.py")) if path.relative_to(root).parts[0] not in tools]
        found.parts[OUR_SOURCE] = Hasher([_source_digest(path) for path in ours]).digest
        found.files.update({path: file_digest(path) for path in ours})
    return found._replace(packages=packages & {"sb3_trust", "sb3_contrib"})


def versions(*fingerprints: Fingerprint) -> dict[str, str]:
    packages = _ALWAYS.union(*(found.packages for found in fingerprints))
    return {package: metadata.version(package) for package in sorted(packages)}


def file_digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:12]


def _probed(values: list[Any], play: bool, jobs: int = 1) -> list[pool.Outcome]:
    return pool.execute([functools.partial(probe.inspect, pool.pickled(value), play) for value in values], jobs)


def _of_probe(outcome: pool.Outcome) -> Fingerprint:
    if outcome.error:
        raise CompareError(f"A factory, class or argument cannot be loaded in another process: {outcome.error}")
    seen = outcome.value
    parts = {f"the source of {name}": _source_digest(file) for name, file in seen["modules"].items()}
    for name in sorted({os.path.basename(path) for path in seen["data"]}):  # By name, so that a project can move.
        namesakes = [file_digest(path) for path in seen["data"] if os.path.basename(path) == name]
        parts[f"the file {name}"] = Hasher(namesakes).digest
    if seen["behaviour"]:
        parts["the environment's behaviour"] = seen["behaviour"]
    files = {file: file_digest(file) for file in seen["modules"].values()}
    return Fingerprint(parts, _SIMULATORS & set(seen["packages"]), files)


def _source_digest(path: str) -> str:
    return _code_digest(pathlib.Path(path).read_bytes()) if path.endswith(".py") else file_digest(path)


@functools.lru_cache(maxsize=1024)
def _code_digest(source: bytes) -> str:
    """Comments and layout do not count."""
    return Hasher(ast.unparse(ast.parse(source))).digest
