"""Decides which stored runs still stand for a request, sets the others aside, and says so."""

import collections
import itertools
import pathlib
from typing import NamedTuple

from sb3_trust.compare import store
from sb3_trust.compare.checks import CompareError
from sb3_trust.compare.records import Record, key_of
from sb3_trust.compare.run import Run


class Decision(NamedTuple):
    missing: list[Run]
    outdated: list[pathlib.Path]
    notes: list[str]


def decide(folder: pathlib.Path, runs: list[Run], reuse_outdated: bool) -> Decision:
    """Other settings under the same label are refused. The same settings on changed code or data are outdated."""
    headers = {(run.header["env"], run.header["algo"]): run.header for run in runs}
    asked = {run.key for run in runs}
    standing, outdated, seeds = set(), [], collections.defaultdict(list)
    for path, old in store.in_folder(folder).items():
        related = [header for (env, _), header in headers.items() if env == old["env"]]
        if not related:
            continue
        new = headers.get(key_of(old)[:2], related[0])
        if clash := store.differences(old, new, exact=not reuse_outdated):
            raise CompareError(
                f"{folder} holds results of {old['algo']} on {old['env']} with different settings ({clash}). "
                "Use another output folder, or another label."
            )
        changed = ", ".join(_changes(old, new))
        if changed and not reuse_outdated:
            outdated.append(path)
            verdict = "Outdated", f"changed since: {changed}"
        else:
            standing.add(key_of(old))
            unchecked = "stored in format 1, which cannot show whether code or data have changed since"
            verdict = (
                "Reused" if key_of(old) in asked else "Kept",
                f"as asked, although this has changed since: {changed}"
                if changed
                else (unchecked if "migrated_from" in old else "trained earlier, and no change was found"),
            )
        seeds[(*verdict, old["algo"], old["env"])].append(old["seed"])
    notes = [
        f"{verdict}: {algo} on {env}, seed{'s' * (len(group) > 1)} {', '.join(map(str, sorted(group)))} ({why})."
        for (verdict, why, algo, env), group in sorted(seeds.items())
    ]
    return Decision([run for run in runs if run.key not in standing], outdated, notes)


def set_aside(folder: pathlib.Path, paths: list[pathlib.Path]) -> pathlib.Path:
    """Move runs and their models to a new folder under ``outdated``, which is laid out as a comparison's."""
    target = next(path for n in itertools.count(1) if not (path := folder / "outdated" / str(n)).exists())
    for path in paths:
        for file in filter(pathlib.Path.exists, (*store.model_files(path), path)):
            (target / file.parent.name).mkdir(parents=True, exist_ok=True)
            file.rename(target / file.parent.name / file.name)
    return target


def _changes(old: Record, new: Record) -> list[str]:
    """What differs, as far as ``old`` can tell. Runs of different algorithms share only their environment."""

    def known(record: Record) -> dict[str, str]:
        parts = record["fingerprint"]["environment"]
        if old["algo"] != new["algo"]:
            return parts
        versions = {f"the version of {package}": version for package, version in record["versions"].items()}
        return parts | record["fingerprint"]["algorithm"] | versions

    before, after = known(old), known(new)
    names = before.keys() & after.keys() if "migrated_from" in old else before.keys() | after.keys()
    return sorted(name for name in names if before.get(name) != after.get(name))
