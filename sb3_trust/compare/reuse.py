"""Decides which stored runs still stand for a request, sets the others aside, and says so."""

import collections
import itertools
import pathlib
from collections.abc import Callable
from typing import NamedTuple

from sb3_trust.compare import store
from sb3_trust.compare.checks import CompareError
from sb3_trust.compare.records import OUR_SOURCE, Record, key_of
from sb3_trust.compare.run import Run


class Decision(NamedTuple):
    missing: list[Run]
    outdated: list[pathlib.Path]
    notes: list[str]


def decide(folder: pathlib.Path, runs: list[Run], reuse_outdated: bool) -> Decision:
    """Other settings under the same label are refused. The same settings on changed code or data are outdated."""
    stored, asked = store.in_folder(folder), {run.key for run in runs}
    changes = _changes(folder, stored, runs, exact=not reuse_outdated)
    outdated, envs = [], collections.defaultdict(list)
    for path, old in stored.items():
        verdict, changed = "Reused" if key_of(old) in asked else "Kept", ", ".join(changes.get(path, ()))
        if changed and not reuse_outdated:
            outdated.append(path)
            verdict, why = "Outdated", f"changed since: {changed}"
        elif changed:
            why = f"as asked, although this has changed since: {changed}"
        elif "migrated_from" in old:
            why = "stored in format 1, which cannot show whether code or data have changed since"
        else:
            why = "trained earlier, and " + (
                "no change was found" if verdict == "Reused" else "not part of this request"
            )
        envs[verdict, why, old["algo"], old["seed"]].append(old["env"])
    standing = {key_of(old) for path, old in stored.items() if path not in outdated}
    return Decision([run for run in runs if run.key not in standing], outdated, _notes(envs))


def mixed(records: list[Record]) -> list[str]:
    """A note for each label whose runs were trained by different versions of our code."""
    sources = collections.defaultdict(set)
    for record in records:
        sources[record["algo"]].add(record["fingerprint"]["algorithm"].get(OUR_SOURCE))
    return [
        f"The runs of {algo} come from {len(versions)} versions of sb3_trust's code."
        for algo, digests in sorted(sources.items())
        if len(versions := digests - {None}) > 1
    ]


def set_aside(folder: pathlib.Path, paths: list[pathlib.Path]) -> pathlib.Path:
    """Move runs and their models to a new folder under ``outdated``, which is laid out as a comparison's."""
    target = next(path for n in itertools.count(1) if not (path := folder / "outdated" / str(n)).exists())
    for path in paths:
        for file in filter(pathlib.Path.exists, (*store.model_files(path), path)):
            (target / file.parent.name).mkdir(parents=True, exist_ok=True)
            file.rename(target / file.parent.name / file.name)
    return target


def _changes(
    folder: pathlib.Path, stored: dict[pathlib.Path, Record], runs: list[Run], exact: bool
) -> dict[pathlib.Path, list[str]]:
    """For each stored run on an environment of the request, the parts of its fingerprint that no longer hold."""
    headers = {run.key[:2]: run.header for run in runs}
    of_env = {env: header for (env, _), header in headers.items()}
    changes, edited = {}, set()
    for path, old in stored.items():
        if (new := headers.get(key_of(old)[:2], of_env.get(old["env"]))) is None:
            continue
        if clash := store.differences(old, new, exact=exact):
            raise CompareError(
                f"{folder} holds results of {old['algo']} on {old['env']} with different settings ({clash}). "
                "Use another output folder, or another label."
            )
        changes[path] = _differing(old, new, lambda record: record["fingerprint"]["environment"])
        if changes[path]:
            edited.add(old["env"])
        if old["algo"] == new["algo"]:
            changes[path] += _differing(old, new, _algorithm_parts)
    # A run of format 1 cannot tell that its environment was edited, but a later run beside it can.
    blind = [path for path in changes if "migrated_from" in stored[path] and stored[path]["env"] in edited]
    return changes | {path: ["the environment"] for path in blind}


def _algorithm_parts(record: Record) -> dict[str, str]:
    versions = {f"the version of {package}": version for package, version in record["versions"].items()}
    return record["fingerprint"]["algorithm"] | versions


def _differing(old: Record, new: Record, parts: Callable[[Record], dict[str, str]]) -> list[str]:
    before, after = parts(old), parts(new)
    names = before.keys() & after.keys() if "migrated_from" in old else before.keys() | after.keys()
    return sorted(name for name in names if before.get(name) != after.get(name))


def _notes(envs: dict[tuple[str, str, str, int], list[str]]) -> list[str]:
    """One line for all the seeds and environments of an algorithm that share a verdict and its reason."""
    seeds = collections.defaultdict(list)
    for (verdict, why, algo, seed), labels in sorted(envs.items()):
        seeds[verdict, why, algo, ", ".join(sorted(labels))].append(str(seed))
    return [
        f"{verdict}: {algo} on {labels}, seed{'s' * (len(group) > 1)} {', '.join(group)} ({why})."
        for (verdict, why, algo, labels), group in seeds.items()
    ]
