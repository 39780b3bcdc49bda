"""Curves and scores from stored runs."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import stats

from sb3_trust.compare.run import BINS
from sb3_trust.compare.store import Record

SCORE_BINS = BINS // 10
CURVE_BINS = BINS // 20

Target = float | str | Mapping[str, float | str] | None


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile-bootstrap interval of the mean over seeds, the first axis. One seed gives none."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan), np.full(values.shape[1:], np.nan)
    missing = np.isnan(values).any(axis=0)
    result = stats.bootstrap((np.nan_to_num(values),), np.mean, n_resamples=2000, method="percentile", axis=0, rng=0)
    low, high = (np.where(missing, np.nan, bound) for bound in result.confidence_interval)
    return low, high


def _trailing_mean(record: Record, bins: int) -> pd.Series:
    """At each bin, the mean return of the episodes that ended in the last ``bins``; or else the latest such mean."""
    sums = (
        pd.DataFrame({"total": record["return_sums"], "count": record["episodes"]}).rolling(bins, min_periods=1).sum()
    )
    return (sums["total"] / sums["count"].where(sums["count"] > 0)).ffill()


def curves(records: list[Record]) -> pd.DataFrame:
    """A row for each run and hundredth of its steps."""
    frames = [
        pd.DataFrame(
            {name: record[name] for name in ("env", "algo", "seed")}
            | {"steps": np.arange(1, BINS + 1) * record["settings"]["steps"] // BINS, "seconds": record["elapsed"]}
            | {"episodes": record["episodes"], "return": _trailing_mean(record, CURVE_BINS)}
        )
        for record in records
    ]
    return pd.concat(frames, ignore_index=True)


def runs(records: list[Record]) -> pd.DataFrame:
    """A row for each run."""
    return pd.DataFrame(
        {name: record[name] for name in ("env", "algo", "seed")}
        | {"steps": record["settings"]["steps"], "final_return": _trailing_mean(record, SCORE_BINS).iloc[-1]}
        | {"half_way_return": _trailing_mean(record, SCORE_BINS).iloc[BINS // 2 - 1]}
        | {"eval_return": np.nan if record["eval_return"] is None else record["eval_return"]}
        | {"seconds": record["seconds"], "steps_per_second": record["steps_taken"] / record["seconds"]}
        for record in records
    )


def by_seed(curve: pd.DataFrame, column: str) -> np.ndarray:
    """One algorithm's curves on one environment, as (seed, bin)."""
    return curve[column].to_numpy(float).reshape(-1, BINS)


def summary(records: list[Record], target: Target = None) -> pd.DataFrame:
    """A row for each environment and algorithm. The target is met when the mean curve over seeds first reaches it."""
    all_curves, rows = curves(records).groupby(["env", "algo"]), []
    for env, of_env in runs(records).groupby("env"):
        finals = of_env.groupby("algo")["final_return"].mean()
        goal = target.get(str(env)) if isinstance(target, Mapping) else target
        goal = finals.min() if goal is None else finals.get(goal, np.nan) if isinstance(goal, str) else goal
        for algo, group in of_env.groupby("algo"):
            curve = all_curves.get_group((env, algo))
            reached = np.flatnonzero(by_seed(curve, "return").mean(0) >= goal - 1e-9 * abs(goal))
            steps, seconds = (
                by_seed(curve, x).mean(0)[reached[0]] if len(reached) else np.nan for x in ("steps", "seconds")
            )
            low, high = interval(group["final_return"].to_numpy())
            rows.append(
                {"env": env, "algo": algo, "seeds": len(group), "steps": group["steps"].iloc[0]}
                | {"final_return": finals[algo], "ci_low": float(low), "ci_high": float(high)}
                | {name: group[name].mean() for name in ("half_way_return", "eval_return", "steps_per_second")}
                | {"target_return": goal, "steps_to_target": steps, "seconds_to_target": seconds}
            )
    return pd.DataFrame(rows)
