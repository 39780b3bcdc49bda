import functools
import json
import os
import pathlib
import shutil
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust import TRPO
from sb3_trust.__main__ import main
from sb3_trust.compare import CompareError, compare, store, tables
from sb3_trust.compare.cli import _algo_kwargs
from sb3_trust.compare.fingerprint import describe

pytestmark = pytest.mark.xdist_group("compare")
AWKWARD = "=1+1 | *a* $x^$ ../_b"


class Counting(gym.Env):
    """Episode k lasts 10 steps and returns k. Seed 1 crashes the interpreter, if asked to."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, crash=False):
        self.steps, self.crash = 0, crash

    def reset(self, *, seed=None, options=None):
        if self.crash and seed == 1:
            os._exit(9)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps % 10 == 0
        return np.zeros(1, np.float32), ended * self.steps / 10, ended, False, {}


REQUEST = {
    "env": {"counting": functools.partial(Counting, crash=True)},
    "algos": {AWKWARD: TRPO},
    "steps": 1000,
    "algo_kwargs": {AWKWARD: {"n_steps": 128, "target_kl": lambda progress: 0.02 * progress}},
    "normalize": True,
    "eval_episodes": 2,
    "target_return": 48,
}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    return compare(**REQUEST, seeds=3, out=tmp_path_factory.mktemp("comparison"))


def test_the_figures_are_those_of_the_episodes(done):
    (row,) = done.summary.to_dict("records")
    assert (row["seeds"], row["final_return"], row["half_way_return"]) == (2, 95.5, 45.5)
    assert (row["steps_to_target"], row["eval_return"]) == (500, 103.5)
    curves = pd.read_csv(done.report.parent / "curves.csv")
    assert curves.groupby("seed")["episodes"].sum().to_dict() == {0: 100, 2: 100}
    assert 0 < row["seconds_to_target"] < curves["seconds"].max()


def test_a_crash_is_reported_and_loses_no_other_run(done):
    assert [(failure.seed, failure.reason[:11]) for failure in done.failures] == [(1, "exit code 9")]
    assert "exit code 9" in done.report.read_text()


def test_labels_stay_text(done):
    folder = done.report.parent
    assert pd.read_csv(folder / "summary.csv")["algo"].tolist() == [f"'{AWKWARD}"]
    assert r"| =1+1 \| \*a\* \$x^\$ ../\_b |" in done.report.read_text()
    assert len(list(folder.glob("runs/*.json"))) == len(list(folder.glob("*.png"))) == 2


def test_finished_runs_are_not_repeated(done, tmp_path):
    folder = shutil.copytree(done.report.parent, tmp_path / "copy")
    before = {path: path.stat().st_mtime_ns for path in folder.glob("runs/*.json")}
    assert not compare(**REQUEST, seeds=[0, 2], out=folder).failures
    assert {path: path.stat().st_mtime_ns for path in before} == before


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 2000},
        {"steps": 2000, "algos": ["a2c"], "algo_kwargs": {}},
        {"n_envs": 2},
        {"env": {"counting": Counting}},
        {"algo_kwargs": {AWKWARD: {"n_steps": 128, "target_kl": lambda progress: 0.03 * progress}}},
    ],
)
def test_different_settings_are_never_mixed(done, change):
    with pytest.raises(CompareError, match="different settings"):
        compare(**REQUEST | change, seeds=[7], out=done.report.parent)


def test_a_damaged_result_is_named(done, tmp_path):
    folder = shutil.copytree(done.report.parent, tmp_path / "copy")
    path = next(folder.glob("runs/*.json"))
    path.write_text(path.read_text()[:100])
    with pytest.raises(CompareError, match=path.name):
        compare(**REQUEST, out=folder)


def test_format_1_results_open():
    (row,) = tables.summary(store.read(pathlib.Path(__file__).parent / "fixtures" / "format_1_comparison")).to_dict(
        "records"
    )
    assert (row["env"], row["algo"], row["final_return"]) == ("counting", "trpo", 95.5)


def test_functions_and_classes_are_told_apart_by_what_they_do():
    def schedule(start):
        return lambda progress: start * progress

    def policy(width):
        return type("Policy", (ActorCriticPolicy,), {"width": width})

    for factory in (schedule, policy):
        assert describe(factory(1)) == describe(factory(1)) != describe(factory(2))


def test_sampling_a_space_does_not_change_the_settings():
    env = type("Env", (gym.Env,), {"observation_space": gym.spaces.Box(0, 1, (2,))})
    before = describe(env)
    env.observation_space.sample()
    assert describe(env) == before


def test_the_interval_is_near_the_normal_one_for_many_seeds():
    values = np.random.default_rng(0).normal(size=400)
    expected = values.mean() + np.array([-1.96, 1.96]) * values.std() / 20
    np.testing.assert_allclose(tables.interval(values), expected, atol=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env CartPol-v1", "CartPol-v1"),
        ("--env no_such_module:Env-v0", "no_such_module"),
        ("--algos trpoo", "Choose from"),
        ("--algos trpo", "same label"),
        ("--steps 0", "steps"),
        ("--steps nan", "steps"),
        ("--seeds 0", "seeds"),
        ("--set trpo.target_kl=-1", "target_kl"),
        ("--set trpo.target_lk=1", "target_lk"),
        ("--set ppo.gamma=0.9", "ppo"),
        ("--set target_kl=1", "LABEL.ARGUMENT=VALUE"),
        ("--set trpo.gamma=print(1)", "literal"),
        ("--target-return ppo", "target_return"),
    ],
)
def test_a_bad_request_is_refused_before_training(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "--out", str(tmp_path / "x"), *f"--env CartPole-v1 --algos trpo --steps 100 {flags}".split()])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "x").exists()


def test_values_on_the_command_line():
    from torch import nn

    settings = [
        "a.b.x=1e-3",
        "a.b.y=false",
        "c.policy_kwargs=dict(net_arch=[8], activation_fn=nn.ReLU)",
        "c.rule=fixed",
    ]
    assert _algo_kwargs(settings) == {
        "a.b": {"x": 0.001, "y": False},
        "c": {"policy_kwargs": {"net_arch": [8], "activation_fn": nn.ReLU}, "rule": "fixed"},
    }


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['scipy'] = None; from sb3_trust.__main__ import main; main(['compare'])"
    assert "'compare' extra" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_a_killed_command_resumes_on_a_users_environment(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium as gym\ngym.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv')\n"
    )
    command = [pathlib.Path(sys.executable).with_name("sb3-trust"), "compare", "--env", "mine:Mine-v0", "--out", "out"]
    command += ["--algos", "kl_ppo", "a2c", "--steps", "2e3", "--seeds", "1", "--jobs", "1"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while not (first := list(tmp_path.glob("out/runs/*.json"))) and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    kept = json.loads(first[0].read_text())
    subprocess.run(command, cwd=tmp_path, check=True)
    assert json.loads(first[0].read_text()) == kept
    assert pd.read_csv(tmp_path / "out" / "runs.csv")["algo"].tolist() == ["a2c", "kl_ppo"]
