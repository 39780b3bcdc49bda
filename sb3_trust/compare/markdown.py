"""The report's tables, as Markdown."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from sb3_trust.compare.records import Record
from sb3_trust.compare.tables import Ranges, metric_names


def text(value: Any) -> str:
    """``value`` as literal text on one line of Markdown."""
    return re.sub(r"([\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(value).split()))


def number(value: float) -> str:
    return "–" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def estimate(value: float, low: float, high: float) -> str:
    return number(value) if math.isnan(low) else f"{number(value)} [{number(low)}, {number(high)}]"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def results(summary: pd.DataFrame) -> str:
    columns = {"target_return": "Target", "steps_to_target": "Steps to target"}
    columns |= {"seconds_to_target": "Seconds to target", "steps_per_second": "Steps/s"}
    optional = {"eval_return": "Deterministic return", "eval_success_rate": "Deterministic success rate"}
    for name in metric_names(summary):
        key = name.removeprefix("info/")
        optional |= {name: "Success rate" if name == "success_rate" else key, f"limit/{key}": f"Limit on {key}"}
    columns |= {name: title for name, title in optional.items() if name in summary and summary[name].notna().any()}
    rows = [
        [text(row["env"]), text(row["algo"]), str(row["seeds"])]
        + [estimate(row["final_return"], row["ci_low"], row["ci_high"])]
        + [number(row[name]) for name in columns]
        for row in summary.to_dict("records")
    ]
    return table(["Environment", "Algorithm", "Seeds", "Final return", *map(text, columns.values())], rows)


def estimate_titles(aggregate: pd.DataFrame, baseline: str | None) -> dict[str, str]:
    titles = {"iqm": "Interquartile mean score", "improvement": f"Probability of beating {baseline}"}
    return {name: title for name, title in titles.items() if aggregate[name].notna().any()}


def across_tasks(aggregate: pd.DataFrame, baseline: str | None) -> str:
    titles = estimate_titles(aggregate, baseline)
    rows = [
        [text(row["algo"]), str(row["tasks"]), str(row["runs"])]
        + [estimate(row[name], row[f"{name}_low"], row[f"{name}_high"]) for name in titles]
        for row in aggregate.to_dict("records")
    ]
    return table(["Algorithm", "Environments", "Runs", *map(text, titles.values())], rows)


def score_ranges(ranges: Ranges) -> str:
    rows = [[text(env), *map(number, bounds)] for env, bounds in ranges.items()]
    return table(["Environment", "Return that scores 0", "Return that scores 1"], rows)


def hyperparameters(arguments: pd.DataFrame) -> str:
    """A row for each argument and a column for each algorithm. A value that varies names its environments."""

    def cell(rows: pd.DataFrame) -> str:
        shown = rows["value"] + rows["final"].map(lambda final: " (changes in training)" if final else "")
        envs = {value: list(group.unique()) for value, group in rows["env"].groupby(shown)}
        return "; ".join(value if len(envs) == 1 else f"{value} on {', '.join(on)}" for value, on in envs.items())

    cells = {key: cell(rows) for key, rows in arguments.groupby(["argument", "algo"])}
    names, algos = (sorted(arguments[column].unique()) for column in ("argument", "algo"))
    rows = [[text(name), *(text(cells.get((name, algo), "")) for algo in algos)] for name in names]
    return table(["Argument", *map(text, algos)], rows)


def settings(records: list[Record]) -> str:
    """Runs with the same labels get separate rows if they came from different code."""
    seeds: dict[tuple[str, ...], list[str]] = {}
    for record in records:
        versions = ", ".join(f"{package} {version}" for package, version in record["versions"].items())
        versions += " (stored in format 1)" * ("migrated_from" in record)
        given = json.dumps(record["settings"], ensure_ascii=False)
        key = record["env"], record["algo"], given, versions, json.dumps(record["fingerprint"], sort_keys=True)
        seeds.setdefault(key, []).append(str(record["seed"]))
    rows = [[*map(text, (*key[:2], ", ".join(group), *key[2:4]))] for key, group in seeds.items()]
    return table(["Environment", "Algorithm", "Seeds", "Settings", "Versions"], rows)
