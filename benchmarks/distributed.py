"""Steps per second of one single-threaded process, and of two ranks under torchrun. Run it on an idle machine.

python -m benchmarks.distributed
"""

import json
import os
import subprocess
import sys
import time

import torch as th
import torch.distributed as dist

import sb3_trust
from sb3_trust.distributed.world import join

ALGORITHMS = ("TRPO", "NPG", "AdaptiveKLPPO")
STEPS_PER_RANK = 20_480


def microseconds(reduce, tensor, count=500):
    start = time.perf_counter()
    for _ in range(count):
        reduce(tensor)
    return round((time.perf_counter() - start) / count * 1e6)


def work():
    """An ordinary training script. On two ranks it also times our reduction of a gradient, and torch's."""
    results, world = {}, join(th.device("cpu"))
    for name in ALGORITHMS:
        model = getattr(sb3_trust, name)("MlpPolicy", "HalfCheetah-v5", seed=0, device="cpu").learn(4096)
        before, start = model.num_timesteps, time.perf_counter()
        model.learn(STEPS_PER_RANK * world.size, reset_num_timesteps=False)
        results[name] = (model.num_timesteps - before) / (time.perf_counter() - start)
    if world.size > 1:
        results["reductions"] = [microseconds(reduce, th.zeros(6000)) for reduce in (world.mean, dist.all_reduce)]
    if world.rank == 0:
        print(json.dumps(results))


def launch(*launcher):
    command = [sys.executable, *launcher, "-m", "benchmarks.distributed", "work"]
    done = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True, check=True
    )
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))


if __name__ == "__main__" and sys.argv[1:] == ["work"]:
    work()
elif __name__ == "__main__":
    one, two = launch(), launch("-m", "torch.distributed.run", "--nproc-per-node=2")
    for name in ALGORITHMS:
        print(f"{name}: {one[name]:,.0f} steps/s alone, {two[name]:,.0f} on two ranks, {two[name] / one[name]:.2f}x")
    print("A reduction of 24 kB takes {} µs; torch's all_reduce takes {} µs".format(*two["reductions"]))
