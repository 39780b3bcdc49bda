"""Where records live: a comparison's folder, with a file for each run, or one file with a line for each."""

import hashlib
import os
import pathlib
import re
from collections.abc import Iterable

from sb3_trust.compare import records
from sb3_trust.compare.checks import CompareError, listed
from sb3_trust.compare.describe import without_digests
from sb3_trust.compare.records import ENVIRONMENT_SETTINGS, Record, key_of
from sb3_trust.files import write_whole

Source = str | os.PathLike[str]


def file_name(*labels: str, seed: int | None = None) -> str:
    """A name that is safe on any file system, and that differs where the labels do."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", "_".join(label[-40:] for label in labels)).lstrip("-")
    digest = hashlib.sha256(repr(list(labels)).encode()).hexdigest()[:8]
    return f"{readable}_{digest}" if seed is None else f"{readable}_{seed}_{digest}"


def path_of(folder: pathlib.Path, env: str, algo: str, seed: int) -> pathlib.Path:
    return folder / "runs" / f"{file_name(env, algo, seed=seed)}.json"


def model_files(path: pathlib.Path) -> tuple[pathlib.Path, pathlib.Path]:
    """Where the run stored at ``path`` keeps its model and its VecNormalize."""
    models = path.parent.parent / "models"
    return models / f"{path.stem}.zip", models / f"{path.stem}_vecnormalize.pkl"


def write(path: pathlib.Path, runs: Iterable[Record]) -> None:
    text = "".join(map(records.dumps, runs))
    write_whole(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def in_folder(folder: pathlib.Path) -> dict[pathlib.Path, Record]:
    return {path: _parsed(path.read_bytes(), str(path)) for path in sorted((folder / "runs").glob("[!.]*.json"))}


def load(sources: Source | Iterable[Source]) -> list[Record]:
    """The runs in comparison folders and exported files, in the present format.

    Where several sources hold an algorithm's runs on an environment, only those of the last source are taken.

    :raises CompareError: If a source is damaged, or the runs cannot stand in one table.
    """
    found: dict[tuple[str, str, int], Record] = {}
    for source in (pathlib.Path(source).expanduser() for source in listed(sources)):
        if source.is_file():
            lines = enumerate(source.read_bytes().splitlines(), start=1)
            runs = [_parsed(line, f"Line {number} of {source}") for number, line in lines if line.strip()]
        elif (source / "runs").is_dir():
            runs = list(in_folder(source).values())
        else:
            raise CompareError(f"{source} is neither a comparison's folder nor a file of runs.")
        replaced = {key_of(run)[:2] for run in runs}
        found = {key: run for key, run in found.items() if key[:2] not in replaced}
        found |= {key_of(run): run for run in runs}
    first: dict[tuple[str, ...], Record] = {}
    for key, run in found.items():
        for group, names in ((key[:1], ["steps"]), (key[:2], None)):
            if changes := differences(first.setdefault(group, run), run, names, exact=False):
                raise CompareError(f"The runs of {' with '.join(group)} have different settings ({changes}).")
    return [found[key] for key in sorted(found)]


def export(sources: Source | Iterable[Source], path: Source, *, logs: bool = False) -> None:
    """Write the runs that ``load(sources)`` gives to one file of JSON lines. ``path`` may be one of the sources.

    :param logs: Keep the ``train/`` logs, which are most of a run's size.
    """
    write(pathlib.Path(path).expanduser(), [run if logs else run | {"logs": {}} for run in load(sources)])


def differences(old: Record, new: Record, names: Iterable[str] | None = None, exact: bool = True) -> str:
    """The settings that differ, in words: of ``names``, or else all that two runs with these labels must share."""
    before, after = old["settings"], new["settings"]
    if not exact or "migrated_from" in old:
        before, after = without_digests(before), without_digests(after)
    names = names or (before.keys() | after.keys() if old["algo"] == new["algo"] else ENVIRONMENT_SETTINGS)
    changed = [name for name in sorted(names) if before.get(name) != after.get(name)]
    return "; ".join(f"{name}: {before.get(name)} there, {after.get(name)} now" for name in changed)


def _parsed(text: bytes, place: str) -> Record:
    try:
        return records.loads(text)
    except (ValueError, KeyError, TypeError) as error:
        raise CompareError(f"{place} cannot be read as a result ({error}). Move it away to run it again.") from error
