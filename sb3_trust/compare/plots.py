"""Learning curves, with a panel for each environment."""

import math
import pathlib

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_trust.compare.tables import by_seed, interval

_STYLES = ("-", "--", ":", "-.")


def _aligned(curve: pd.DataFrame, against: str) -> tuple[np.ndarray, np.ndarray]:
    """The seeds' returns at common points, up to where the first of them ends."""
    xs, returns = by_seed(curve, against), by_seed(curve, "return")
    grid = np.linspace(xs[:, 0].max(), xs[:, -1].min(), xs.shape[1])
    return grid, np.array([np.interp(grid, x, y) for x, y in zip(xs, returns, strict=True)])


@mpl.rc_context({"text.parse_math": False, "text.usetex": False})
def plot(curves: pd.DataFrame, against: str, path: pathlib.Path) -> None:
    """The mean over seeds against "steps" or "seconds", in its 95% bootstrap band."""
    envs, algos = curves["env"].unique(), sorted(curves["algo"].unique())
    columns = min(len(envs), 2 if len(envs) == 4 else 3)
    rows = math.ceil(len(envs) / columns)
    figure = Figure(figsize=(max(4.2 * columns, 6.5), 3.2 * rows + 0.7), layout="constrained")
    lines = {}
    for position, env in enumerate(envs, start=1):
        axes = figure.add_subplot(rows, columns, position)
        for algo, curve in curves[curves["env"] == env].groupby("algo"):
            index, (x, returns) = algos.index(algo), _aligned(curve, against)
            color, style = f"C{index % 10}", _STYLES[index // 10 % len(_STYLES)]
            (lines[str(algo)],) = axes.plot(x, returns.mean(0), color=color, linestyle=style)
            axes.fill_between(x, *interval(returns), color=color, alpha=0.15, linewidth=0)
        axes.set(title=env, xlabel=against, ylabel="training return", xlim=(0, None))
        if against == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    legend = figure.legend(
        lines.values(),
        ["label"] * len(lines),
        loc="outside lower center",
        ncols=min(len(lines), 2 * columns + 1),
        frameon=False,
    )
    # Set afterwards, since matplotlib hides a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set_text(label)
    figure.savefig(path, dpi=110)
