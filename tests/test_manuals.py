"""Every block of code in the manuals runs as it stands, but for training only a little."""

import os
import pathlib
import re
import shlex
import subprocess
import sys

import matplotlib
import pytest
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_trust.__main__ import main
from tests.compare.conftest import quick  # noqa: F401
from tests.distributed.test_distributed import free_port

ROOT = pathlib.Path(__file__).parents[1]
SHORTER = {
    r"--steps \S+": "--steps 600",
    r"--seeds \d+": "--seeds 2",
    r"--n-trials \d+": "--n-trials 2 --n-evaluations 1 --eval-episodes 1 --no-optim-plots",
    r"--trial-id \d+": "--trial-id 1",
    r"zoo enjoy": "zoo enjoy -n 100",
    r"zoo plot_train": "zoo plot_train -w 5",
    r"--nproc-per-node=8": "--nproc-per-node=1",
}
SCRIPT = "from sb3_trust import TRPO\nprint('steps:', TRPO('MlpPolicy', 'CartPole-v1').learn(1).num_timesteps)"


def blocks(page):
    """The language and the code of each. Text is pseudocode, or what a program prints."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language != "text"]


def torchrun(arguments):
    pathlib.Path("train.py").write_text(SCRIPT)
    port = free_port()
    line = shlex.join([f"--master-port={port}", "--master-addr=127.0.0.1", *arguments]).replace("29500", port)
    launches = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *shlex.split(line.replace("$NODE", node))],
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in ("01" if "$NODE" in line else "0")
    ]
    assert "".join(launch.communicate(timeout=300)[0] for launch in launches).count("2048") == 2


def shell(code):
    for pattern, shorter in (SHORTER | {r"\$FIRST_MACHINE": "127.0.0.1", r"\\\n": ""}).items():
        code = re.sub(pattern, shorter, code)
    for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
        if program == "sb3-trust":
            assert not main(arguments)
        elif program == "torchrun":
            torchrun(arguments)
        elif program == "make":  # These set up the environment that the tests run in, and run the tests.
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
        elif program == "pip":
            assert arguments[0] == "install" and (ROOT / arguments[1] / "pyproject.toml").exists()
        else:
            assert program == "python"
            subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, env=os.environ | {"MPLBACKEND": "agg"})


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    "page",
    [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks(page)],
    ids=os.path.basename,
)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    learn = OnPolicyAlgorithm.learn
    monkeypatch.setattr(
        OnPolicyAlgorithm,
        "learn",
        lambda model, total_timesteps, *rest, **named: learn(
            model, total_timesteps if page.stem == "compare" else 500, *rest, **named
        ),
    )
    namespace = {"__name__": "__main__"}
    for language, code in blocks(page):
        monkeypatch.setattr(sys, "argv", ["script.py"])
        if language == "python":
            exec(code, namespace)
        elif language == "yaml":
            pathlib.Path("mine.yml").write_text(code)
            shell(f"sb3-trust zoo train --algo npg --env {code.partition(':')[0]} -conf mine.yml")
        else:
            assert language == "sh"
            shell(code)
