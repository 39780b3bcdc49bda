"""Whole comparisons, with real workers."""

import functools
import json
import pathlib
import subprocess
import sys
import time

import filelock
import pandas as pd
import pytest

from sb3_trust import TRPO
from sb3_trust.compare import compare
from tests.compare.environments import Counting

pytestmark = pytest.mark.xdist_group("compare")
AWKWARD = "=1+1 | *a* $x^$ ../_b"


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    return compare(
        {"counting": functools.partial(Counting, crash=True)},
        {AWKWARD: TRPO},
        steps=1000,
        seeds=3,
        out=tmp_path_factory.mktemp("comparison"),
        algo_kwargs={AWKWARD: {"n_steps": 128, "target_kl": lambda progress: 0.02 * progress}},
        normalize=True,
        eval_episodes=2,
        target_return=48,
        formats=["svg", "pdf"],
        jobs=1,
    )


def test_the_figures_are_those_of_the_episodes(done):
    (row,) = done.summary.to_dict("records")
    assert (row["seeds"], row["final_return"], row["half_way_return"]) == (2, 95.5, 45.5)
    assert (row["steps_to_target"], row["eval_return"]) == (500, 1.5)
    curves = pd.read_csv(done.report.parent / "curves.csv")
    assert curves.groupby("seed")["episodes"].sum().to_dict() == {0: 100, 2: 100}
    assert 0 < row["seconds_to_target"] < curves["seconds"].max()


def test_a_crash_is_reported_and_loses_no_other_run(done):
    assert [failure.seed for failure in done.failures] == [1]
    assert "the process died" in done.report.read_text()
    assert done.failures[0].log.exists()


def test_labels_stay_text(done):
    folder = done.report.parent
    assert pd.read_csv(folder / "summary.csv")["algo"].tolist() == [f"'{AWKWARD}"]
    assert r"| =1+1 \| \*a\* \$x^\$ ../\_b |" in done.report.read_text()
    assert AWKWARD in (folder / "return_vs_steps.svg").read_text()
    assert (folder / "return_vs_steps.pdf").read_bytes().startswith(b"%PDF")
    assert len(list(folder.glob("runs/*.json"))) == 2


def test_a_missing_extra_is_named(monkeypatch, capsys):
    from sb3_trust.__main__ import main

    for name in [name for name in sys.modules if name.startswith("sb3_trust.compare")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "filelock", None)
    monkeypatch.setattr(sys, "path", sys.path[:])
    with pytest.raises(SystemExit, match="2"):
        main(["compare"])
    assert "'compare' extra" in capsys.readouterr().err


STALLING = """
import pathlib, time
import filelock
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Mine(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        if seed == 1 and pathlib.Path("stall").exists():
            with filelock.FileLock("alive"):
                pathlib.Path("stalled").touch()
                time.sleep(600)
        return super().reset(seed=seed)

gym.register("Mine-v0", Mine)
"""


def test_a_killed_command_leaves_no_worker_and_resumes(tmp_path, monkeypatch, quick):
    (tmp_path / "stalling.py").write_text(STALLING)
    (tmp_path / "stall").touch()
    command = [pathlib.Path(sys.executable).with_name("sb3-trust"), "compare", "--env", "stalling:Mine-v0"]
    command += ["--out", "out", "--algos", "a2c", "--steps", "1e2", "--seeds", "2", "--jobs", "1"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while not (tmp_path / "stalled").exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    with filelock.FileLock(tmp_path / "alive", timeout=120):  # Free once the stalled worker is gone.
        (first,) = tmp_path.glob("out/runs/*.json")
    kept = json.loads(first.read_text())

    (tmp_path / "stall").unlink()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    result = compare("stalling:Mine-v0", "a2c", 100, seeds=2, out="out")
    assert result.notes == ["Reused: a2c on stalling:Mine-v0, seed 0 (trained earlier, and no change was found)."]
    assert json.loads(first.read_text()) == kept
    assert result.summary["seeds"].tolist() == [2]
