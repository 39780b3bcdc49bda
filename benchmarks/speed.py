"""Wall time of ``learn()`` for our algorithms and their peers, cell by cell, with peak memory.

    python -m benchmarks.speed cartpole halfcheetah     # these cells
    python -m benchmarks.speed --all

Every run has a fresh process, and the runs of a cell take turns. Run it on an idle machine.
"""

import argparse
import json
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import sb3_contrib
import stable_baselines3
import torch as th

import sb3_trust
from benchmarks.cells import CELLS

ALGORITHMS = {
    "trpo": sb3_trust.TRPO,
    "npg": sb3_trust.NPG,
    "kl_ppo": sb3_trust.AdaptiveKLPPO,
    "contrib_trpo": sb3_contrib.TRPO,
    "ppo": stable_baselines3.PPO,
    "maskable_ppo": sb3_contrib.MaskablePPO,
    "recurrent_ppo": sb3_contrib.RecurrentPPO,
}
OURS = ("trpo", "npg", "kl_ppo")


class Stopwatch:
    """Adds up the time spent in the ``step`` of a VecEnv, or of a Gymnasium vector environment."""

    def __init__(self, env):
        self.env, self.seconds, self._step = env, 0.0, env.step
        env.step = self.step

    def step(self, actions):
        start = time.perf_counter()
        result = self._step(actions)
        self.seconds += time.perf_counter() - start
        return result


def measure(cell_name, algo):
    """Microseconds for each step: in all, outside the environments, and in ``train()``."""
    cell = CELLS[cell_name]
    cell = cell if algo in OURS else cell._replace(**cell.for_peers)
    if cell.threads:
        th.set_num_threads(cell.threads)
    watches = []

    def make_env():
        watches.append(Stopwatch(cell.make_env()))
        return watches[-1].env

    policy = cell.policy.replace("Maskable", "") if algo == "maskable_ppo" else cell.policy
    model = ALGORITHMS[algo](policy, make_env(), seed=0, device="cpu", **cell.kwargs)
    updates, train = [], model.train

    def timed_train():
        start = time.perf_counter()
        train()
        updates.append(time.perf_counter() - start)

    model.train, callback = timed_train, cell.callback(make_env)
    start = time.perf_counter()
    model.learn(cell.steps, callback)
    total = time.perf_counter() - start
    for watch in watches:
        watch.env.close()
    seconds = {"total": total, "outside": total - sum(watch.seconds for watch in watches), "train": sum(updates)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {name: value / model.num_timesteps * 1e6 for name, value in seconds.items()} | {"megabytes": peak}


def step_alone(cell_name):
    """Microseconds for each step of ``VecEnv.step`` with random actions: the limit."""
    cell = CELLS[cell_name]
    env = cell.make_env()
    env.reset()
    space = env.single_action_space if cell.native else env.action_space
    actions = [np.array([space.sample() for _ in range(env.num_envs)]) for _ in range(4096 // env.num_envs)]
    start = time.perf_counter()
    for batch in actions:
        env.step(batch)
    return (time.perf_counter() - start) / 4096 * 1e6


def isolated(function, *args):
    """In a process forked from one that has only done the imports, which is quicker than importing again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cells", nargs="*", default=["cartpole", "halfcheetah"], help=", ".join(CELLS))
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--algos", nargs="+", choices=ALGORITHMS, help="instead of ours and the cell's peers")
    parser.add_argument("--repeats", type=int, default=1, help="the run of median time is shown")
    parser.add_argument("--json", help="a file to append the figures to, a line for each cell")
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["benchmarks.cells", "sb3_contrib", "sb3_trust", "torch._dynamo"])
    print(f"{os.cpu_count()} cores, {th.get_num_threads()} torch threads; µs for each step")
    for name in CELLS if args.all else args.cells:
        algos = args.algos or [*OURS, *CELLS[name].peers]
        rounds = [{algo: isolated(measure, name, algo) for algo in algos} for _ in range(args.repeats)]
        figures = {a: sorted((r[a] for r in rounds), key=lambda x: x["total"])[args.repeats // 2] for a in algos}
        limit = isolated(step_alone, name)
        print(f"\n{name}: VecEnv.step alone {limit:.1f}")
        for algo, own in figures.items():
            line = "  ".join(f"{key} {value:7.1f}" for key, value in own.items())
            peers = {peer: figures[peer] for peer in figures if peer not in OURS and algo in OURS}
            ratios = [
                f"{x['total'] / own['total']:.1f}x {p} ({x['outside'] / own['outside']:.1f}x outside)"
                for p, x in peers.items()
            ]
            print(f"  {algo:14}{line}  {', '.join(ratios)}", flush=True)
        if args.json:
            rounded = {algo: {key: round(value, 1) for key, value in own.items()} for algo, own in figures.items()}
            with open(args.json, "a") as file:
                print(json.dumps({"cell": name, "step_alone": round(limit, 1), **rounded}), file=file)


if __name__ == "__main__":
    main()
