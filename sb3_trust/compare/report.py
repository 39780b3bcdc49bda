"""The CSV files, the Markdown report and the plots of everything in an output folder."""

import json
import math
import pathlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from sb3_trust.compare import tables
from sb3_trust.compare.plots import plot
from sb3_trust.compare.pool import Failure
from sb3_trust.compare.store import Record

FILES = ("report.md", "summary.csv", "runs.csv", "curves.csv", "return_vs_steps.png", "return_vs_seconds.png")

_METHOD = """\
The final return is the mean over the training episodes that ended in the last tenth of the steps, with its 95%
bootstrap interval over seeds. A curve averages the episodes of the last twentieth, and the target is met when the
mean curve first reaches it. Where no episode ended in a span, the latest earlier value stands. Seconds are wall time
on one thread, with other runs alongside. A dash is a target never met, or a figure that these runs cannot give."""


def text(value: Any) -> str:
    """``value`` as literal text on one line of Markdown."""
    return re.sub(r"([\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(value).split()))


def number(value: float) -> str:
    return "–" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def results_table(summary: pd.DataFrame) -> str:
    columns = {
        "target_return": "Target",
        "steps_to_target": "Steps to target",
        "seconds_to_target": "Seconds to target",
    }
    columns["steps_per_second"] = "Steps/s"
    if summary["eval_return"].notna().any():
        columns["eval_return"] = "Deterministic return"
    rows = [
        [text(row["env"]), text(row["algo"]), str(row["seeds"])]
        + [f"{number(row['final_return'])} [{number(row['ci_low'])}, {number(row['ci_high'])}]"]
        + [number(row[name]) for name in columns]
        for row in summary.to_dict("records")
    ]
    return markdown_table(["Environment", "Algorithm", "Seeds", "Final return", *columns.values()], rows)


def _settings_table(records: list[Record]) -> str:
    groups: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        groups.setdefault((record["env"], record["algo"]), []).append(record)
    rows = [
        [
            env,
            algo,
            ", ".join(str(record["seed"]) for record in group),
            json.dumps(group[0]["settings"], ensure_ascii=False),
            ", ".join(f"{package} {version}" for package, version in group[0]["versions"].items()),
        ]
        for (env, algo), group in groups.items()
    ]
    return markdown_table(
        ["Environment", "Algorithm", "Seeds", "Settings", "Versions"], [[*map(text, row)] for row in rows]
    )


def _write_csv(table: pd.DataFrame, path: pathlib.Path) -> None:
    # A spreadsheet would run a label that starts like a formula.
    labels = {name: table[name].str.replace(r"^(?=\s*[=+\-@])", "'", regex=True) for name in ("env", "algo")}
    table.assign(**labels).to_csv(path, index=False, float_format="%.7g")


def write(folder: pathlib.Path, records: list[Record], failures: list[Failure], target: tables.Target) -> pd.DataFrame:
    """Returns the summary."""
    sections, summary = ["# Comparison"], pd.DataFrame()
    if failures:
        rows = [[text(cell) for cell in (*failure[:4], failure.log.relative_to(folder))] for failure in failures]
        sections += ["## Failed runs", markdown_table(["Environment", "Algorithm", "Seed", "Reason", "Log"], rows)]
    if records:
        summary, curves = tables.summary(records, target), tables.curves(records)
        for name, table in (("summary", summary), ("runs", tables.runs(records)), ("curves", curves)):
            _write_csv(table, folder / f"{name}.csv")
        sections += ["## Results", results_table(summary), _METHOD]
        for against in ("steps", "seconds"):
            plot(curves, against, folder / f"return_vs_{against}.png")
            sections.append(f"![Return against {against}](return_vs_{against}.png)")
        sections += ["## Settings", _settings_table(records)]
    (folder / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return summary
