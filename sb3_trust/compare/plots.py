"""Learning curves with a panel for each environment, and the estimates across environments."""

import math
import pathlib
from collections.abc import Iterable, Mapping

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_trust.compare.statistics import interval
from sb3_trust.compare.tables import by_seed

FORMATS = ("png", "pdf", "svg")

_LINES = ("-", "--", ":", "-.")
# Labels are the user's text, not TeX. Publishers refuse PDF's default Type 3 fonts.
_style = mpl.rc_context({"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42})


@_style
def curves(
    table: pd.DataFrame, x: str, y: str, y_label: str, algos: list[str], limits: Mapping[str, Iterable[float]]
) -> Figure:
    """The mean of column ``y`` over seeds, against "steps" or "seconds", in its 95% bootstrap band.

    :param algos: All labels of the comparison, so that each has one colour in every plot.
    :param limits: Levels to mark, by environment.
    """
    table = table[table.groupby(["env", "algo", "seed"])[y].transform("count") > 0] if y != "return" else table
    envs = table["env"].unique()
    columns = min(len(envs), 2 if len(envs) == 4 else 3 if len(envs) <= 12 else 4)
    rows = math.ceil(len(envs) / columns)
    figure = Figure(figsize=(max(4.2 * columns, 6.5), 3.2 * rows + 0.7), layout="constrained")
    lines, marks = {}, []
    for position, env in enumerate(envs, start=1):
        axes = figure.add_subplot(rows, columns, position)
        for algo, curve in table[table["env"] == env].groupby("algo"):
            index, (grid, values) = algos.index(str(algo)), _aligned(curve, x, y)
            color, style, marker = f"C{index % 10}", _LINES[index // 10 % len(_LINES)], "o" * (len(grid) == 1)
            (lines[str(algo)],) = axes.plot(grid, values.mean(0), color=color, linestyle=style, marker=marker)
            axes.fill_between(grid, *interval(values), color=color, alpha=0.15, linewidth=0)
        marks += [axes.axhline(limit, color="black", linestyle="--", linewidth=1) for limit in limits.get(env, ())]
        axes.set(title=env, xlabel=x, ylabel=y_label, xlim=(0, None))
        if x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    entries = [*sorted(lines.items()), *(("limit", mark) for mark in marks[:1])]
    legend = figure.legend(
        [line for _, line in entries],
        ["label"] * len(entries),
        loc="outside lower center",
        ncols=min(len(entries), 2 * columns + 1),
        frameon=False,
    )
    # Set afterwards, since matplotlib hides a label that starts with an underscore.
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)
    return figure


@_style
def aggregate(table: pd.DataFrame, titles: Mapping[str, str], algos: list[str]) -> Figure:
    """A panel for each estimate in ``titles``, with each algorithm's value and interval."""
    figure = Figure(figsize=(1.5 + 4 * len(titles), 1 + 0.4 * len(table)), layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        colors, positions = [f"C{algos.index(algo) % 10}" for algo in table["algo"]], np.arange(len(table))
        axes.hlines(positions, table[f"{name}_low"], table[f"{name}_high"], colors, linewidth=9, alpha=0.4)
        axes.scatter(table[name], positions, c=colors, zorder=3)
        axes.set(xlabel=title, yticks=positions, yticklabels=table["algo"], ylim=(len(table) - 0.5, -0.5))
        if name == "improvement":
            axes.axvline(0.5, color="black", linestyle="--", linewidth=1)
            axes.set_xlim(-0.03, 1.03)
        axes.grid(axis="x", alpha=0.3)
    return figure


@_style
def save(figure: Figure, path: pathlib.Path) -> None:
    figure.savefig(path, dpi=110)


def _aligned(curve: pd.DataFrame, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    """The seeds' values at common points, up to where the first of them ends."""
    xs, ys = by_seed(curve, x), by_seed(curve, y)
    if (xs == xs[0]).all():
        return xs[0], ys
    grid = np.linspace(xs[:, 0].max(), xs[:, -1].min(), xs.shape[1])
    return grid, np.array([np.interp(grid, *seed) for seed in zip(xs, ys, strict=True)])
