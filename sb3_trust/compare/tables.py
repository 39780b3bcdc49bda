"""Curves and scores from stored runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sb3_trust.compare import statistics
from sb3_trust.compare.records import BINS, Record

SCORE_BINS = BINS // 10
CURVE_BINS = BINS // 20

Target = float | str | Mapping[str, float | str] | None
Ranges = Mapping[str, tuple[float, float]]


def metric_names(table: pd.DataFrame) -> list[str]:
    """The columns that come from the training episodes' ``info``."""
    return sorted(name for name in table.columns if name == "success_rate" or name.startswith("info/"))


def curves(records: list[Record]) -> pd.DataFrame:
    """A row for each run and hundredth of its steps."""
    return _stacked(
        _labels(record)
        | {"steps": _steps(record), "seconds": record["elapsed"], "episodes": record["episodes"]}
        | {name: _trailing_mean(record, sums, CURVE_BINS) for name, sums in _sums(record).items()}
        for record in records
    )


def evaluations(records: list[Record]) -> pd.DataFrame:
    """A row for each run and point of deterministic evaluation."""
    return _stacked(_labels(record) | _floats(record["evaluations"]) for record in records if record["evaluations"])


def logs(records: list[Record]) -> pd.DataFrame:
    """A row for each run and hundredth of its steps in which there was an update, with the ``train/`` numbers."""
    table = _stacked(_labels(run) | {"steps": _steps(run)} | _floats(run["logs"]) for run in records if run["logs"])
    return table.dropna(how="all", subset=[name for name in table.columns if name.startswith("train/")])


def runs(records: list[Record]) -> pd.DataFrame:
    """A row for each run."""
    rows = []
    for record in records:
        means = {name: _trailing_mean(record, sums, SCORE_BINS) for name, sums in _sums(record).items()}
        returns, evaluated = means.pop("return"), _floats(record["evaluations"])
        rows.append(
            _labels(record)
            | {"steps": record["settings"]["steps"], "final_return": returns.iloc[-1]}
            | {"half_way_return": returns.iloc[BINS // 2 - 1], "eval_return": np.nan}
            | {"seconds": record["seconds"], "steps_per_second": record["steps_taken"] / record["seconds"]}
            | {"first_return": returns.bfill().iloc[0]}
            | {name: series.iloc[-1] for name, series in means.items()}
            | {f"eval_{name}": values[-1] for name, values in evaluated.items() if name != "steps"}
            | {f"limit/{name.removeprefix('info/')}": limit for name, limit in record["limits"].items()}
        )
    return pd.DataFrame(rows)


def by_seed(curve: pd.DataFrame, column: str) -> np.ndarray:
    """One algorithm's curves on one environment, as (seed, point)."""
    return curve[column].to_numpy(float).reshape(curve["seed"].nunique(), -1)


def summary(records: list[Record], target: Target = None) -> pd.DataFrame:
    """A row for each environment and algorithm. The target is met when the mean curve over seeds first reaches it."""
    all_curves, all_runs, rows = curves(records).groupby(["env", "algo"]), runs(records), []
    optional = list(all_runs.columns[all_runs.columns.get_loc("first_return") + 1 :])
    for env, of_env in all_runs.groupby("env"):
        finals = of_env.groupby("algo")["final_return"].mean()
        goal = target.get(str(env)) if isinstance(target, Mapping) else target
        goal = finals.min() if goal is None else finals.get(goal, np.nan) if isinstance(goal, str) else goal
        for algo, group in of_env.groupby("algo"):
            curve = all_curves.get_group((env, algo))
            reached = np.flatnonzero(by_seed(curve, "return").mean(0) >= goal - 1e-9 * abs(goal))
            steps, seconds = (
                by_seed(curve, x).mean(0)[reached[0]] if len(reached) else np.nan for x in ("steps", "seconds")
            )
            low, high = statistics.interval(group["final_return"].to_numpy())
            rows.append(
                {"env": env, "algo": algo, "seeds": len(group), "steps": group["steps"].iloc[0]}
                | {"final_return": finals[algo], "ci_low": float(low), "ci_high": float(high)}
                | {name: group[name].mean() for name in ("half_way_return", "eval_return", "steps_per_second")}
                | {"target_return": goal, "steps_to_target": steps, "seconds_to_target": seconds}
                | {name: group[name].mean(skipna=False) for name in optional}
            )
    return pd.DataFrame(rows)


def score_ranges(records: list[Record], given: Ranges | None = None) -> dict[str, tuple[float, float]]:
    """The returns that score 0 and 1 on each environment.

    Unless given, 0 is the mean return of the runs' first episodes, or the worst final return if that is lower, and 1
    is the best final return. Environments on which a run finished no episode are left out.
    """
    return {
        str(env): (given or {}).get(str(env))
        or (min(group["first_return"].mean(), group["final_return"].min()), group["final_return"].max())
        for env, group in runs(records).groupby("env")
        if group["final_return"].notna().all()
    }


def aggregate(
    records: list[Record], baseline: str | None = None, ranges: Ranges | None = None, column: str = "final_return"
) -> pd.DataFrame:
    """A row for each algorithm that ran on every environment, with estimates across the environments.

    ``iqm`` is the interquartile mean of the normalised scores, and ``improvement`` is the probability of beating
    ``baseline``. Each has a 95% stratified bootstrap interval, in ``_low`` and ``_high``.

    :param column: The column of ``runs`` to score, such as ``eval_return`` or ``half_way_return``.
    """
    bounds, scores = score_ranges(records, ranges), {}
    for algo, group in runs(records).dropna(subset=column).groupby("algo"):
        returns = {env: part.to_numpy() for env, part in group.groupby("env")[column]}
        if bounds and returns.keys() >= bounds.keys():
            scores[algo] = [(returns[env] - low) / (high - low or 1) for env, (low, high) in bounds.items()]
    rows = []
    for algo, own in scores.items():
        estimates = {"iqm": statistics.interquartile_mean(own), "improvement": (np.nan,) * 3}
        if baseline in scores and algo != baseline:
            estimates["improvement"] = statistics.probability_of_improvement(own, scores[baseline])
        row = {"algo": algo, "tasks": len(own), "runs": sum(map(len, own))}
        for name, values in estimates.items():
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
        rows.append(row)
    return pd.DataFrame(rows)


def hyperparameters(records: list[Record]) -> pd.DataFrame:
    """A row for each run and argument: its value at the start and, if it had changed by then, at the end."""
    return pd.DataFrame(
        [
            _labels(record)
            | {"argument": name, "value": str(value), "final": str(record["final_arguments"].get(name, ""))}
            for record in records
            for name, value in record["arguments"].items()
        ]
    )


def _labels(record: Record) -> dict[str, Any]:
    return {name: record[name] for name in ("env", "algo", "seed")}


def _steps(record: Record) -> np.ndarray:
    return np.arange(1, BINS + 1) * record["settings"]["steps"] // BINS


def _floats(series: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    return {name: np.array(values, int if name == "steps" else float) for name, values in series.items()}


def _sums(record: Record) -> dict[str, np.ndarray]:
    return _floats({"return": record["return_sums"], **record["info_sums"]})


def _stacked(columns: Any) -> pd.DataFrame:
    return pd.concat([pd.DataFrame(each) for each in columns] or [pd.DataFrame()], ignore_index=True)


def _trailing_mean(record: Record, sums: np.ndarray, bins: int) -> pd.Series:
    """At each bin, the mean over the episodes that ended in the last ``bins``; or else the latest such mean."""
    total, count = (np.convolve(values, np.ones(bins))[:BINS] for values in (sums, record["episodes"]))
    latest = np.maximum.accumulate(np.where(count > 0, np.arange(BINS), 0))
    return pd.Series((total / np.where(count > 0, count, np.nan))[latest])
