"""Steps per second of one single-threaded process, and of two ranks under torchrun. Run it on an idle machine.

python -m benchmarks.distributed
"""

import json
import os
import statistics
import subprocess
import sys
import time
from unittest import mock

import sb3_trust
from sb3_trust.distributed.world import Ranks

ALGORITHMS = ("TRPO", "NPG", "AdaptiveKLPPO")
STEPS_PER_RANK = 30_720
ROUNDS = 3


def work():
    """An ordinary training script, which also counts the reductions of one update."""
    results = {}
    for name in ALGORITHMS:
        model = getattr(sb3_trust, name)("MlpPolicy", "HalfCheetah-v5", seed=0, device="cpu").learn(4096)
        with mock.patch.object(Ranks, "_sum", autospec=True, side_effect=Ranks._sum) as reductions:
            model.learn(1, reset_num_timesteps=False)
        sizes = [call.args[1].nbytes for call in reductions.call_args_list]
        start = time.perf_counter()
        model.learn(STEPS_PER_RANK * int(os.environ.get("WORLD_SIZE", 1)))
        rate = model.num_timesteps / (time.perf_counter() - start)
        results[name] = {"rate": rate, "reductions": len(sizes), "bytes": sum(sizes), "largest": max(sizes, default=0)}
    if os.environ.get("RANK", "0") == "0":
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
    rounds = [(launch(), launch("-m", "torch.distributed.run", "--nproc-per-node=2")) for _ in range(ROUNDS)]
    for name in ALGORITHMS:
        one, two = (statistics.median(pair[index][name]["rate"] for pair in rounds) for index in (0, 1))
        traffic = {key: value for key, value in rounds[0][1][name].items() if key != "rate"}
        print(f"{name}: {one:,.0f} steps/s alone, {two:,.0f} on two ranks, {two / one:.2f}x; each update: {traffic}")
