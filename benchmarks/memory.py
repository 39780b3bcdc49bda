"""Megabytes that one ``train()`` adds to the process, for CnnPolicy on 4×84×84 images. Linux only.

python -m benchmarks.memory TRPO 1024
"""

import pathlib
import resource
import sys

from stable_baselines3.common.callbacks import BaseCallback

import sb3_trust
from benchmarks.cells import CELLS
from benchmarks.images import N_ENVS


class BeforeTrain(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.resident = int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


if __name__ == "__main__":
    name, samples, before = sys.argv[1], int(sys.argv[2]), BeforeTrain()
    getattr(sb3_trust, name)("CnnPolicy", CELLS["cnn_84"].make_env(), n_steps=samples // N_ENVS, device="cpu").learn(
        1, before
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{name}, {samples} samples: train() adds {(peak - before.resident) / 1e6:.0f} MB")
