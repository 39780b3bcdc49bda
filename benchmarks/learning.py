"""The learning benchmarks: named sets of calls to ``compare``, whose runs are kept in ``benchmarks/results``.

    python -m benchmarks.learning tasks                    # the tables, from the kept runs
    python -m benchmarks.learning tasks --out runs/again   # train everything anew

With ``--only``, the other labels' runs are the kept ones. ``--keep`` puts the folder's runs in the suite's file, in
place of the kept runs with the same labels.
"""

import argparse
import pathlib
from functools import partial

import numpy as np
from sb3_contrib import MaskablePPO, RecurrentPPO

from benchmarks.cells import Extractor
from benchmarks.tasks import REPORT_ONLY, TASKS, TUNING
from examples.action_masks import Market
from examples.images import Catch
from examples.inventory import Inventory
from examples.memory import Corridor
from examples.speed_limit import LIMITS, SpeedLimit
from sb3_trust.compare import compare, export, load, markdown, tables

RESULTS = pathlib.Path(__file__).parent / "results"
OURS = {name: (name, {}) for name in ("trpo", "npg", "kl_ppo")}
PEERS = {name: (name, {}) for name in ("contrib_trpo", "ppo")}
MUJOCO = [f"{name}-v5" for name in ("Ant", "HalfCheetah", "Hopper", "Walker2d", "Humanoid", "Swimmer")]
EXTRACTOR = {"policy_kwargs": {"features_extractor_class": Extractor}}


def having(entries, **kwargs):
    return {label: (algo, own | kwargs) for label, (algo, own) in entries.items()}


# Each call: the environment's label and factory, the steps, and {label: (algorithm, arguments)}.
SUITES = {
    "tasks": [(name, task.make, task.steps, OURS | PEERS) for name, task in TASKS.items()],
    "million": [(name, name, 1_000_000, {"trpo": OURS["trpo"]}) for name in MUJOCO],
    "costs": [("Inventory", Inventory, 200_000, having(OURS, cost_limit=25))]
    + [(name, partial(SpeedLimit, name), 1_000_000, having({"trpo": OURS["trpo"]}, cost_limit=25)) for name in LIMITS],
    "policies": [
        ("Market", Market, 25_000, having(OURS, policy="MaskableMlpPolicy") | {"maskable_ppo": (MaskablePPO, {})}),
        ("Corridor", Corridor, 12_000, having(OURS | {"recurrent_ppo": (RecurrentPPO, {})}, policy="MlpLstmPolicy")),
        ("Catch", Catch, 16_000, {name: (name, {}) for name in ("trpo", "contrib_trpo")}),
        ("CartPole-v1", "CartPole-v1", 25_000, {name: (name, EXTRACTOR) for name in ("trpo", "contrib_trpo")}),
    ],
}


def train(suite, folder, seeds, only, envs, jobs):
    calls = {}
    for name, env, steps, entries in SUITES[suite]:
        chosen = {label: entry for label, entry in entries.items() if only is None or label in only}
        if chosen and (envs is None or name in envs):
            calls.setdefault((steps, repr(chosen)), (chosen, {}))[1][name] = env
    for (steps, _), (chosen, own) in calls.items():
        algos, kwargs = ({label: entry[index] for label, entry in chosen.items()} for index in (0, 1))
        result = compare(own, algos, steps, seeds, out=folder, algo_kwargs=kwargs, jobs=jobs)
        assert not result.failures, result.failures


def grid(summary, cell):
    """A row for each environment and a column for each algorithm."""
    algos = sorted(summary["algo"].unique(), key=lambda algo: (list(OURS).index(algo) if algo in OURS else 9, algo))
    cells = {(row.env, row.algo): cell(row) for row in summary.itertuples()}
    rows = [[env, *(cells.get((env, algo), "") for algo in algos)] for env in summary["env"].unique()]
    return markdown.table(["", *algos], rows)


def show_tasks(records):
    """Each list apart, against the better peer of each task."""
    for title, tasks in (("Tuned on", TUNING), ("Not tuned on", REPORT_ONLY)):
        own = [record for record in records if record["env"] in tasks]
        finals = tables.summary(own).pivot(index="env", columns="algo", values="final_return")
        rivals = finals[list(PEERS)].idxmax(axis=1).to_dict()

        def cell(row, finals=finals, rivals=rivals):
            text = f"{markdown.number(row.final_return)} ({row.seeds})"
            if row.algo in OURS:
                text += "; never" if np.isnan(row.steps_to_target) else f"; {row.steps_to_target / row.steps:.0%}"
            return (
                f"**{text}**" if row.algo in OURS and row.final_return < finals.loc[row.env, rivals[row.env]] else text
            )

        ranges = {env: (tasks[env].random_return, finals.loc[env].max()) for env in finals.index}
        print(f"\n{title}", grid(tables.summary(own, rivals), cell), sep="\n\n")
        print("", markdown.across_tasks(tables.aggregate(own, "ppo", ranges), "ppo"), sep="\n")


def show(records):
    print(grid(tables.summary(records), lambda row: markdown.estimate(row.final_return, row.ci_low, row.ci_high)))


def show_costs(records):
    """The excess is by how much an episode's cost is over the limit, on average over the curve of a run."""
    keys = ["env", "algo", "seed"]
    runs, curves = tables.runs(records).set_index(keys), tables.curves(records).set_index(keys)
    runs["excess"] = (curves["info/cost"] - runs["limit/cost"]).clip(lower=0).groupby(keys).mean()
    print(runs[["final_return", "info/cost", "limit/cost", "excess"]].round(2).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--out", type=pathlib.Path, help="train whatever this folder lacks")
    parser.add_argument("--seeds", nargs="+", type=int, default=[201, 202, 203])
    parser.add_argument("--only", nargs="+", help="the labels to train")
    parser.add_argument("--envs", nargs="+", help="the environments to train on")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--keep", action="store_true")
    args = parser.parse_args()
    kept = RESULTS / f"{args.suite}.jsonl"
    sources = [kept] * kept.exists()
    if args.out:
        train(args.suite, args.out, args.seeds, args.only, args.envs, args.jobs)
        sources.append(args.out)
    if args.keep:
        export(sources, kept)
    {"tasks": show_tasks, "costs": show_costs}.get(args.suite, show)(load(sources))
