"""The learning benchmarks: named sets of calls to ``compare``, whose runs are kept in ``benchmarks/results``.

    python -m benchmarks.learning main                    # the tables, from the kept runs
    python -m benchmarks.learning main --out runs/again   # train everything anew

With ``--only``, the other labels' runs are the kept ones. ``--keep`` puts the folder's runs in the suite's file, in
place of the kept runs with the same labels.

The defaults were chosen on seeds below 100.
"""

import argparse
import pathlib

import pandas as pd
from sb3_contrib import MaskablePPO, RecurrentPPO

from benchmarks.cells import Extractor
from examples.action_masks import Market
from examples.images import Catch
from examples.memory import Corridor
from sb3_trust.compare import compare, export, load, markdown, tables

RESULTS = pathlib.Path(__file__).parent / "results"
SEEDS = (101, 102, 103)
MUJOCO = [f"{name}-v5" for name in ("HalfCheetah", "Hopper", "Walker2d", "Ant")]
OTHERS = ["Acrobot-v1", "LunarLander-v3", "Taxi-v4"]
OTHERS += [f"{name}-v5" for name in ("InvertedPendulum", "InvertedDoublePendulum", "Reacher", "Swimmer")]
OURS = {name: (name, {}) for name in ("trpo", "npg", "kl_ppo")}
PEERS = {name: (name, {}) for name in ("contrib_trpo", "ppo")}
A2C = {"a2c": ("a2c", {})}
RIVAL = {"trpo": "contrib_trpo", "npg": "contrib_trpo", "kl_ppo": "ppo"}


def zoo_tuned(env):
    """RL Zoo's entry for sb3-contrib's TRPO on the -v4 task."""
    kwargs = {"normalize": True, "n_envs": 2, "n_steps": 1024, "cg_max_steps": 25, "n_critic_updates": 20}
    return {"zoo_trpo": ("contrib_trpo", kwargs | ({"target_kl": 0.04} if env == "HalfCheetah-v5" else {}))}


def with_policy(policy, entries):
    return {label: (algo, kwargs | {"policy": policy}) for label, (algo, kwargs) in entries.items()}


TRPO_ABLATIONS = {
    "trpo": ("trpo", {}),
    "no standardize": ("trpo", {"standardize": False}),
    "no momentum": ("trpo", {"momentum": 0.0}),
    "log_std_init=0": ("trpo", {"policy_kwargs": {"log_std_init": 0.0}}),
    "usual Adam": ("trpo", {"learning_rate": 1e-3, "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-5}}}),
    "usual settings": ("trpo", {"n_steps": 2048, "cg_damping": 0.1, "gamma": 0.99, "gae_lambda": 0.95}),
}
ANT_ABLATIONS = {
    "trpo": ("trpo", {}),
    "long horizon": ("trpo", {"gamma": 0.995, "gae_lambda": 0.96}),
    "kl_ppo": ("kl_ppo", {}),
    "kl_ppo, no max_ratio": ("kl_ppo", {"max_ratio": float("inf")}),
}
EXTRACTOR = {"policy_kwargs": {"features_extractor_class": Extractor}}

# Each call: the environment, the steps, {label: (algorithm, arguments)}, and deterministic episodes at the end.
SUITES = {
    "main": [(env, 100_000, OURS | PEERS | A2C, 0) for env in ("CartPole-v1", "Pendulum-v1")]
    + [(env, 300_000, OURS | PEERS | A2C | zoo_tuned(env), 0) for env in MUJOCO],
    "other": [(env, 100_000, OURS | PEERS, 0) for env in OTHERS],
    "million": [(env, 1_000_000, {"trpo": ("trpo", {})}, 10) for env in MUJOCO]
    + [(env, 1_000_000, {"constant radius": ("trpo", {"target_kl": 0.025})}, 10) for env in MUJOCO[:3]],
    "ablation": [(env, 100_000, TRPO_ABLATIONS, 0) for env in MUJOCO[:2]]
    + [("Pendulum-v1", 40_000, TRPO_ABLATIONS, 0), ("Ant-v5", 300_000, ANT_ABLATIONS, 0)],
    "policies": [
        (Market, 25_000, with_policy("MaskableMlpPolicy", OURS) | {"maskable_ppo": (MaskablePPO, {})}, 0),
        (Corridor, 12_000, with_policy("MlpLstmPolicy", OURS | {"recurrent_ppo": (RecurrentPPO, {})}), 0),
        (Corridor, 12_000, {"trpo, MLP": ("trpo", {})}, 0),
        (Catch, 16_000, {name: (name, {}) for name in ("trpo", "contrib_trpo")}, 0),
        ("CartPole-v1", 25_000, {name: (name, EXTRACTOR) for name in ("trpo", "contrib_trpo")}, 0),
    ],
}


def train(suite, folder, only=None, jobs=None):
    for env, steps, entries, episodes in SUITES[suite]:
        if chosen := {label: entry for label, entry in entries.items() if only is None or label in only}:
            algos, kwargs = ({label: entry[index] for label, entry in chosen.items()} for index in (0, 1))
            result = compare(
                env, algos, steps, SEEDS, out=folder, algo_kwargs=kwargs, eval_episodes=episodes, jobs=jobs
            )
            assert not result.failures, result.failures


def grid(summary, cell):
    """A row for each environment and a column for each algorithm."""
    algos = list(summary["algo"].unique())
    cells = {(row.env, row.algo): cell(row) for row in summary.itertuples()}
    rows = [[env, *(cells.get((env, algo), "") for algo in algos)] for env in summary["env"].unique()]
    return markdown.table(["", *algos], rows)


def show(records):
    summary = tables.summary(records)
    print(grid(summary, lambda row: markdown.estimate(row.final_return, row.ci_low, row.ci_high)))
    if len(aggregate := tables.aggregate(records, "ppo")):
        print("\nAcross the environments", markdown.across_tasks(aggregate, "ppo"), sep="\n")
    if summary["eval_return"].notna().any():
        returns = tables.runs(records).groupby(["env", "algo"])["eval_return"]
        print("\nDeterministic return", returns.agg(["mean", lambda seeds: list(seeds.round())]), sep="\n")
    elif "ppo" in set(summary["algo"]):
        races = pd.concat(tables.summary(records, peer).query(f"algo == {own!r}") for own, peer in RIVAL.items())
        print("\nThe share of its rival's steps in which each reaches the rival's final return")
        print(grid(races, lambda row: f"{row.steps_to_target / row.steps:.0%}".replace("nan%", "never")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--out", type=pathlib.Path, help="train whatever this folder lacks")
    parser.add_argument("--only", nargs="+", help="the labels to train")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--keep", action="store_true", help="store the runs of --out in benchmarks/results")
    args = parser.parse_args()
    kept = RESULTS / f"{args.suite}.jsonl"
    sources = [kept] if kept.exists() else []
    if args.out:
        train(args.suite, args.out, args.only, args.jobs)
        sources.append(args.out)
    if args.keep:
        export(sources, kept)
    show(load(sources))
