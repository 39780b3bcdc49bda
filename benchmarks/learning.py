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
from benchmarks.images import ATARI_PPO, GAMES, N_ENVS, SMALL_CNN
from benchmarks.tasks import REPORT_ONLY, TASKS, TUNING
from examples.action_masks import Market
from examples.images import Catch
from examples.inventory import Inventory
from examples.memory import Corridor
from examples.speed_limit import LIMITS, SpeedLimit
from sb3_trust.compare import compare, export, load, markdown, plots, tables

RESULTS = pathlib.Path(__file__).parent / "results"
OURS = {name: (name, {}) for name in ("trpo", "npg", "kl_ppo")}
PEERS = {name: (name, {}) for name in ("contrib_trpo", "ppo")}
MUJOCO = [f"{name}-v5" for name in ("Ant", "HalfCheetah", "Hopper", "Walker2d", "Humanoid", "Swimmer")]
EXTRACTOR = {"policy_kwargs": {"features_extractor_class": Extractor}}
ON_PIXELS = {name: OURS[name] for name in ("trpo", "kl_ppo")} | {"ppo": ("ppo", ATARI_PPO)}
ABLATIONS = {
    "none": {},
    "no replay": {"n_critic_rollouts": 0},
    "no reuse by the actor": {"n_actor_rollouts": 1},
    "fixed horizon": {"gamma": 0.99},
    "fixed radius": {"target_kl": 0.015},
    "no scaling": {"standardize": False},
    "with momentum": {"momentum": 0.7},
}


def having(entries, **kwargs):
    return {label: (algo, own | kwargs) for label, (algo, own) in entries.items()}


# Each call: the environment's label and factory, the steps, and {label: (algorithm, arguments)}.
SUITES = {
    "tasks": [(name, task.make, task.steps, OURS | PEERS) for name, task in TASKS.items()],
    "million": [(name, name, 1_000_000, {"trpo": OURS["trpo"]}) for name in MUJOCO],
    "costs": [("Inventory", Inventory, 200_000, having(OURS, cost_limit=25))]
    + [(name, partial(SpeedLimit, name), 1_000_000, having({"trpo": OURS["trpo"]}, cost_limit=25)) for name in LIMITS],
    "ablations": [
        (name, task.make, task.steps, {label: ("trpo", own) for label, own in ABLATIONS.items()})
        for name, task in TUNING.items()
    ],
    "sac": [(name, name, 12_000, {"sac": ("sac", {})}) for name in ("HalfCheetah-v5", "Hopper-v5")],
    "images": [
        (name, make, 100_000 if "Door" in name else 400_000, having(ON_PIXELS, n_envs=N_ENVS, **SMALL_CNN))
        for name, make in GAMES.items()
    ],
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
        episodes = 10 if suite == "million" else 0
        result = compare(own, algos, steps, seeds, out=folder, algo_kwargs=kwargs, eval_episodes=episodes, jobs=jobs)
        assert not result.failures, result.failures


def grid(summary, cell):
    """A row for each environment and a column for each algorithm."""
    algos = sorted(summary["algo"].unique(), key=lambda algo: (list(OURS).index(algo) if algo in OURS else 9, algo))
    cells = {(row.env, row.algo): cell(row) for row in summary.itertuples()}
    rows = [[env, *(cells.get((env, algo), "") for algo in algos)] for env in summary["env"].unique()]
    return markdown.table(["", *algos], rows)


def show_tasks(records):
    """Each list apart, against the better peer of each task."""
    finals = tables.summary(records).pivot(index="env", columns="algo", values="final_return")
    summary = tables.summary(records, finals[list(PEERS)].idxmax(axis=1).to_dict())
    summary["behind"] = summary["final_return"] < summary["env"].map(finals[list(PEERS)].max(axis=1))

    def cell(row):
        text = f"{markdown.number(row.final_return)} ({row.seeds})"
        if row.algo in OURS:
            text += "; never" if np.isnan(row.steps_to_target) else f"; {row.steps_to_target / row.steps:.0%}"
        return f"**{text}**" if row.algo in OURS and row.behind else text

    for title, tasks in (("Tuned on", TUNING), ("Not tuned on", REPORT_ONLY)):
        print(f"\n{title}", grid(summary[summary["env"].isin(tasks)], cell), sep="\n\n")
    ranges = {env: (TASKS[env].random_return, finals.loc[env].max()) for env in finals.index}
    for title, tasks in (("All", TASKS), ("Tuned on", TUNING), ("Not tuned on", REPORT_ONLY)):
        own = [record for record in records if record["env"] in tasks]
        print(f"\n{title}", markdown.across_tasks(tables.aggregate(own, "ppo", ranges), "ppo"), sep="\n\n")
    print("", counts(records, summary), sep="\n")


def counts(records, summary):
    """On how many tasks each class ends behind the better peer, needs at most half its steps, and falls back."""
    curves = tables.curves(records).groupby(["algo", "env", "steps"])
    rows = []
    for algo in OURS:
        own, means = summary[summary["algo"] == algo].set_index("env"), curves["return"].mean()[algo].groupby("env")
        behind = own["behind"]
        fell = means.max() - own["final_return"] > (means.max() - means.min()) / 20
        rows.append([algo, *(str(x.sum()) for x in (behind, own["steps_to_target"] <= own["steps"] / 2, fell))])
    return markdown.table(["Algorithm", "Ends behind", "Half the steps", "Falls back"], rows)


def show(records):
    print(grid(tables.summary(records), lambda row: markdown.estimate(row.final_return, row.ci_low, row.ci_high)))


def show_million(records):
    print(tables.runs(records)[["env", "seed", "final_return", "eval_return"]].round().to_string(index=False))


def show_images(records):
    """With the seconds of a whole run, and the share of PPO's in which ours reached its final return."""
    seconds = tables.runs(records).groupby(["env", "algo"])["seconds"].mean()

    def cell(row):
        text = f"{markdown.number(row.final_return)} in {seconds[row.env, row.algo]:.0f} s"
        share = row.seconds_to_target / seconds[row.env, "ppo"]
        return text if row.algo == "ppo" else f"{text}; {'never' if np.isnan(share) else f'{share:.0%}'}"

    print(grid(tables.summary(records, "ppo"), cell))


def show_ablations(records):
    """The mean and the median of the tasks' scores, where a random policy has 0 and unchanged TRPO ends at 1."""
    runs = tables.runs(records)
    low = runs["env"].map(lambda env: TUNING[env].random_return)
    high = runs["env"].map(runs[runs["algo"] == "none"].groupby("env")["final_return"].mean())
    scores = runs[["half_way_return", "final_return"]].sub(low, axis=0).div(high - low, axis=0)
    by_task = scores.groupby([runs["algo"], runs["env"]]).mean()
    print(by_task.groupby("algo").agg(["mean", "median"]).round(2).to_string())


def show_sac(records):
    """Beside the return that TRPO's kept runs had after as many seconds."""
    ours = tables.curves([run for run in load(RESULTS / "million.jsonl") if run["algo"] == "trpo"])
    for env, runs in tables.runs(records).groupby("env"):
        seconds, curve = runs["seconds"].mean(), ours[ours["env"] == env].groupby("steps")[["seconds", "return"]].mean()
        steps = (curve["seconds"] - seconds).abs().idxmin()
        print(f"{env}, {seconds:.0f} s: SAC {runs['final_return'].mean():.0f}", end=", ")
        print(f"TRPO {curve.loc[steps, 'return']:.0f} after {steps} steps")


def show_costs(records):
    """The excess is by how much an episode's cost is over the limit, on average over the curve of a run."""
    keys = ["env", "algo", "seed"]
    runs, curves = tables.runs(records).set_index(keys), tables.curves(records).set_index(keys)
    runs["excess"] = (curves["info/cost"] - runs["limit/cost"]).clip(lower=0).groupby(keys).mean()
    columns = {"final_return": ["count", "mean", "min", "max"], "info/cost": ["mean", "max"], "excess": "mean"}
    print(runs.groupby(keys[:2]).agg(columns).round(2).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--out", type=pathlib.Path, help="train whatever this folder lacks")
    parser.add_argument("--seeds", nargs="+", type=int, default=[301, 302, 303, 304, 305])
    parser.add_argument("--only", nargs="+", help="the labels to train")
    parser.add_argument("--envs", nargs="+", help="the environments to train on")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--keep", action="store_true")
    parser.add_argument("--plot", type=pathlib.Path, help="draw the curves of --envs, or of the untuned tasks, here")
    args = parser.parse_args()
    kept = RESULTS / f"{args.suite}.jsonl"
    sources = [kept] * kept.exists()
    if args.out:
        train(args.suite, args.out, args.seeds, args.only, args.envs, args.jobs)
        sources.append(args.out)
    if args.keep:
        export(sources, kept)
    globals().get(f"show_{args.suite}", show)(load(sources))
    if args.plot:
        curves = tables.curves([run for run in load(sources) if run["env"] in (args.envs or REPORT_ONLY)])
        plots.save(plots.curves(curves, "steps", "return", "Return", list(OURS | PEERS), {}), args.plot)
