"""``sb3-trust zoo``."""

import argparse
import importlib
import sys

from sb3_trust.extras import needs_extra
from sb3_trust.zoo import register

SCRIPTS = {
    "train": "rl_zoo3.train",
    "enjoy": "rl_zoo3.enjoy",
    "plot_train": "rl_zoo3.plots.plot_train",
    "all_plots": "rl_zoo3.plots.all_plots",
    "plot_from_file": "rl_zoo3.plots.plot_from_file",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="sb3-trust zoo",
        usage="%(prog)s SCRIPT [RL Zoo's flags ...]",
        description="Run one of RL Zoo's scripts with npg, trust_trpo and kl_ppo registered.",
    )
    parser.add_argument("script", choices=SCRIPTS)
    script = parser.parse_args(argv[:1]).script
    with needs_extra("zoo"):
        run = getattr(importlib.import_module(SCRIPTS[script]), script)
    register()
    sys.argv = [f"{parser.prog} {script}", *argv[1:]]
    run()
    return 0
