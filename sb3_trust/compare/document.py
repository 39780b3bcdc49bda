"""Writes the report, its CSV files and its plots into a folder."""

import dataclasses
import math
import numbers
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from sb3_trust.compare import markdown, plots, store, tables
from sb3_trust.compare.checks import CompareError
from sb3_trust.compare.records import Record
from sb3_trust.compare.run import Failure

_TABLES = ("summary", "runs", "curves", "aggregate", "evaluations", "training", "hyperparameters")
_PLOTS = (
    "return_vs_steps",
    "return_vs_seconds",
    "evaluation_vs_steps",
    "success_rate_vs_steps",
    "info_*_vs_steps",
    "aggregate",
)

TITLE = "# Comparison"
_METHOD = """\
The final return is the mean over the training episodes that ended in the last tenth of the steps, with its 95%
bootstrap interval over seeds. A curve averages the episodes of the last twentieth, and the target is met when the
mean curve first reaches it. Where no episode ended in a span, the latest earlier value stands. Seconds are wall time
on one thread, with other runs alongside. A dash is a target never met, or a figure that these runs cannot give."""
_AGGREGATE = """\
A run's score is its final return, scaled to the range below. The intervals are 95% bootstrap intervals that resample
the seeds of each environment. An algorithm is listed only if it ran on all of these environments."""


class Comparison(NamedTuple):
    summary: pd.DataFrame
    """A row for each environment and algorithm, as in summary.csv."""
    failures: list[Failure]
    report: pathlib.Path
    aggregate: pd.DataFrame
    """A row for each algorithm, as in aggregate.csv. It is empty unless there are several environments."""
    notes: list[str]
    """Which earlier runs were reused or set aside, and why."""
    baseline: str | None


@dataclasses.dataclass(frozen=True)
class Options:
    """What shapes a report, and has no bearing on the runs."""

    target_return: tables.Target
    baseline: str | None
    score_ranges: tables.Ranges
    formats: list[str]

    def check(self, headers: list[Record]) -> None:
        envs, labels = (sorted({header[name] for header in headers}) for name in ("env", "algo"))
        target = self.target_return
        for name, given in (("target_return", target), ("score_ranges", self.score_ranges)):
            if isinstance(given, Mapping) and (unknown := sorted(given.keys() - set(envs))):
                raise CompareError(f"{name} names {unknown}, but the environments are {envs}.")
        for goal in target.values() if isinstance(target, Mapping) else [target]:
            if not (goal is None or _is_finite(goal) or str(goal) in labels):
                raise CompareError(f"target_return must be a number or one of {labels}, not {goal!r}.")
        if self.baseline is not None and self.baseline not in labels:
            raise CompareError(f"baseline must be one of {labels}, not {self.baseline!r}.")
        for env, bounds in self.score_ranges.items():
            match bounds:
                case [low, high] if _is_finite(low) and _is_finite(high) and low < high:
                    continue
            raise CompareError(f"The score range of {env} must be two numbers, the lower first, not {bounds!r}.")
        if not self.formats or set(self.formats) - set(plots.FORMATS):
            raise CompareError(f"formats must be some of {', '.join(plots.FORMATS)}, not {self.formats}.")


def files_in(folder: pathlib.Path) -> list[pathlib.Path]:
    """The files there that a report would replace."""
    patterns = ["report.md", *(f"{name}.csv" for name in _TABLES)]
    patterns += [f"{name}.{suffix}" for name in _PLOTS for suffix in plots.FORMATS]
    return [path for pattern in patterns for path in folder.glob(pattern)]


def write(
    folder: pathlib.Path, records: list[Record], options: Options, failures: list[Failure], notes: list[str]
) -> Comparison:
    algos = sorted({record["algo"] for record in records})
    baseline = options.baseline or ("ppo" if "ppo" in algos else None)
    made = _tables(records, options, baseline) if records else dict.fromkeys(_TABLES, pd.DataFrame())
    # Nothing of an earlier report may stay as it was. Its plots are drawn again in the formats that they had.
    earlier = files_in(folder)
    formats = [each for each in plots.FORMATS if each in options.formats or folder / f"{_PLOTS[0]}.{each}" in earlier]
    sections = [TITLE]
    if failures:
        rows = [[*map(markdown.text, (*failure[:4], failure.log.relative_to(folder)))] for failure in failures]
        sections += ["## Failed runs", markdown.table(["Environment", "Algorithm", "Seed", "Reason", "Log"], rows)]
    for path in earlier:
        path.unlink()
    for name, table in made.items():
        if len(table):
            _write_csv(table, folder / f"{name}.csv")

    def picture(name: str, figure: Figure) -> str:
        for suffix in formats:
            plots.save(figure, folder / f"{name}.{suffix}")
        shown = min(formats, key=("png", "svg", "pdf").index)
        return f"{'!' * (shown != 'pdf')}[{markdown.text(name)}]({name}.{shown})"

    if len(aggregate := made["aggregate"]):
        sections += ["## Across environments", markdown.across_tasks(aggregate, baseline)]
        sections += [
            picture("aggregate", plots.aggregate(aggregate, markdown.estimate_titles(aggregate, baseline), algos))
        ]
        sections += [_AGGREGATE, markdown.score_ranges(tables.score_ranges(records, options.score_ranges))]
    if records:
        sections += ["## Results", markdown.results(made["summary"]), _METHOD]
        sections += [picture(*named) for named in _curves(made, algos)]
        if len(made["hyperparameters"]):
            sections += ["## Hyperparameters", markdown.hyperparameters(made["hyperparameters"])]
        sections += ["## Settings", markdown.settings(records)]
    if notes:
        sections += ["## Earlier runs", "\n".join(f"- {markdown.text(note)}" for note in notes)]
    sections += _outdated(folder)
    (folder / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return Comparison(made["summary"], failures, folder / "report.md", aggregate, notes, baseline)


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _tables(records: list[Record], options: Options, baseline: str | None) -> dict[str, pd.DataFrame]:
    several = len({record["env"] for record in records}) > 1
    return {
        "summary": tables.summary(records, options.target_return),
        "runs": tables.runs(records),
        "curves": tables.curves(records),
        "aggregate": tables.aggregate(records, baseline, options.score_ranges) if several else pd.DataFrame(),
        "evaluations": tables.evaluations(records),
        "training": tables.logs(records),
        "hyperparameters": tables.hyperparameters(records),
    }


def _curves(made: dict[str, pd.DataFrame], algos: list[str]) -> Iterator[tuple[str, Figure]]:
    curves, evaluations, summary = made["curves"], made["evaluations"], made["summary"]
    for x in ("steps", "seconds"):
        yield f"return_vs_{x}", plots.curves(curves, x, "return", "training return", algos, {})
    if len(evaluations) and evaluations.duplicated(["env", "algo", "seed"]).any():
        yield "evaluation_vs_steps", plots.curves(evaluations, "steps", "return", "deterministic return", algos, {})
    for name in tables.metric_names(curves):
        if curves[name].notna().any():
            key = name.removeprefix("info/")
            limit = f"limit/{key}"
            limits = summary.dropna(subset=limit).groupby("env")[limit].unique().to_dict() if limit in summary else {}
            stem, label = (name, "success rate") if name == "success_rate" else (f"info_{_stem(key)}", key)
            yield f"{stem}_vs_steps", plots.curves(curves, "steps", name, label, algos, limits)


def _stem(key: str) -> str:
    return key if key.isascii() and key.isidentifier() and key.islower() and len(key) <= 40 else store.file_name(key)


def _outdated(folder: pathlib.Path) -> Sequence[str]:
    sections = []
    for batch in sorted(folder.glob("outdated/*/runs")):
        if records := store.load(batch.parent):
            sections += [f"## Set aside in outdated/{markdown.text(batch.parent.name)}"]
            sections += ["These runs came from other code or data, and count nowhere above."]
            sections += [markdown.results(tables.summary(records))]
    return sections


def _write_csv(table: pd.DataFrame, path: pathlib.Path) -> None:
    # A spreadsheet would run a text that starts like a formula. A negative number is left as it is.
    formula = r"^(?=\s*[=+\-@])(?!-[\d.]+(?:e[+-]\d+)?$)"
    texts = {name: table[name].str.replace(formula, "'", regex=True) for name in table.select_dtypes(exclude="number")}
    table.assign(**texts).to_csv(path, index=False, float_format="%.7g")
