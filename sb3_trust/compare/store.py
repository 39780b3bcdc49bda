"""The output folder: one JSON file for each finished run, which is never written again."""

import json
import pathlib
import re
from typing import Any

from sb3_trust.compare.fingerprint import digest
from sb3_trust.compare.plan import CompareError
from sb3_trust.compare.run import BINS, FORMAT, Run

Record = dict[str, Any]
_KEYS = {"format", "env", "algo", "seed", "settings", "versions", "steps_taken", "seconds", "eval_return"}
_SERIES = ("episodes", "return_sums", "elapsed")


def path_of(folder: pathlib.Path, env: str, algo: str, seed: int) -> pathlib.Path:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{env[-40:]}_{algo[:40]}").lstrip("-")
    return folder / "runs" / f"{readable}_{seed}_{digest([env, algo])[:8]}.json"


def read(folder: pathlib.Path) -> list[Record]:
    records: dict[tuple[str, str, int], Record] = {}
    for path in sorted((folder / "runs").glob("[!.]*.json")):
        try:
            record = json.loads(path.read_bytes())
            if record["format"] > FORMAT:
                raise CompareError(f"it has format {record['format']}, from a newer sb3_trust")
            if _KEYS - record.keys() or any(len(record[name]) != BINS for name in _SERIES):
                raise CompareError("it is incomplete")
        except (ValueError, KeyError, TypeError) as error:
            raise CompareError(f"{path} cannot be read as a result ({error}). Move it away to run it again.") from error
        _require_compatible(folder, record, list(records.values()))
        records[record["env"], record["algo"], record["seed"]] = record
    return [records[key] for key in sorted(records)]


def missing(folder: pathlib.Path, runs: list[Run]) -> list[Run]:
    """The runs that the folder lacks. Refuses any whose results could not stand beside those it has."""
    records = read(folder)
    for run in runs:
        _require_compatible(folder, run.header, records)
    done = {(record["env"], record["algo"], record["seed"]) for record in records}
    return [run for run in runs if (run.header["env"], run.header["algo"], run.seed) not in done]


def _require_compatible(folder: pathlib.Path, new: Record, records: list[Record]) -> None:
    """One label means one set of settings and versions, and one environment means one budget."""
    for old in records:
        if old["env"] != new["env"]:
            continue
        before, after = ({**record["settings"], **record["versions"]} for record in (old, new))
        names = before.keys() | after.keys() if old["algo"] == new["algo"] else {"environment", "steps"}
        if changes := [
            f"{n}: {before.get(n)} there, {after.get(n)} now" for n in sorted(names) if before.get(n) != after.get(n)
        ]:
            raise CompareError(
                f"{folder} holds results of {old['algo']} on {old['env']} with different settings "
                f"({'; '.join(changes)}). Use another output folder, or another label."
            )
