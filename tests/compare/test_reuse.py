"""An old run is reused only while it still stands for the request."""

import functools
import importlib
import os
import subprocess
import sys

import gymnasium as gym
import pandas as pd
import pytest

import sb3_trust
from sb3_trust.compare import CompareError, compare, fingerprint, load
from sb3_trust.compare.describe import describe
from tests.compare.environments import Counting

pytestmark = pytest.mark.usefixtures("quick")

SHOP = """
import pathlib
import gymnasium as gym
import shop_rules
from tests.compare.environments import Counting

PRICES = pathlib.Path(__file__).with_name("prices.txt").read_text().split()

class Shop(Counting):
    def step(self, action):
        observation, _, *rest = super().step(action)
        # The probe is too short to meet these numbers.
        return observation, float(PRICES[0]) * shop_rules.RATE * (self.steps > 90), *rest
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    for name, text in {"shop.py": SHOP, "shop_rules.py": "RATE = 1", "prices.txt": "2"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(algos="a2c", **kwargs):
        for name in ("shop", "shop_rules"):
            sys.modules.pop(name, None)
        return compare(importlib.import_module("shop").Shop, algos, 100, seeds=1, out=tmp_path / "out", **kwargs)

    return run


def test_edits_to_source_and_data_retrain_and_comments_do_not(shop, tmp_path):
    assert shop({"a2c": "a2c", "other": "a2c"}).summary["final_return"].tolist() == [20, 20]
    (tmp_path / "shop_rules.py").write_text("# Per item.\nRATE  =  1\n")
    assert [note[:17] for note in shop().notes] == ["Kept: other on Sh", "Reused: a2c on Sh"]

    (tmp_path / "shop_rules.py").write_text("RATE = 10")
    (tmp_path / "prices.txt").write_text("3")
    kept = shop(reuse_outdated=True)
    assert kept.summary["final_return"].tolist() == [20, 20] and "although this has changed" in kept.notes[0]
    result = shop()
    assert result.summary["final_return"].tolist() == [300]
    assert (
        result.notes[0]
        == "Outdated: a2c on Shop, seed 0 (changed since: the file prices.txt, the source of shop_rules)."
    )
    assert [run["algo"] for run in load(tmp_path / "out" / "outdated" / "1")] == ["a2c", "other"]
    assert "Set aside in outdated/1" in result.report.read_text()


def test_a_change_that_only_behaviour_shows(tmp_path, monkeypatch):
    def make():
        return gym.wrappers.TransformReward(Counting(), lambda reward: reward * int(os.getenv("SHOP_RATE")))

    for rate in (1, 2):
        monkeypatch.setenv("SHOP_RATE", str(rate))
        result = compare(make, "a2c", 100, seeds=1, out=tmp_path)
        assert result.summary["final_return"].tolist() == [10 * rate]
    assert "the environment's behaviour" in result.notes[0]


def test_a_change_to_our_code_retrains_our_runs_alone(tmp_path, monkeypatch):
    (tmp_path / "package").mkdir()
    monkeypatch.setattr(sb3_trust, "__file__", str(tmp_path / "package" / "__init__.py"))
    for gamma in (0.99, 0.9):
        (tmp_path / "package" / "defaults.py").write_text(f"GAMMA = {gamma}")
        result = compare(Counting, ["trpo", "a2c"], 64, 1, out=tmp_path / "out", algo_kwargs={"trpo": {"n_steps": 64}})
    assert result.notes[:2] == [
        "Outdated: trpo on Counting, seed 0 (changed since: the source of sb3_trust).",
        "Reused: a2c on Counting, seed 0 (trained earlier, and no change was found).",
    ]


def test_a_file_edited_while_runs_wait_fails_them(tmp_path, monkeypatch):
    digests = iter(range(1000))
    monkeypatch.setattr(fingerprint, "file_digest", lambda path: next(digests))
    with pytest.raises(RuntimeError, match="was edited after the comparison started"):
        compare(Counting, "a2c", 10, seeds=1, out=tmp_path)


def test_an_environment_that_crashes_its_probe_still_has_its_source_noted():
    def make():
        return gym.wrappers.TransformReward(Counting(), lambda _: os._exit(3))

    (found,) = fingerprint.of_environments([make], jobs=1)
    assert "the source of tests.compare.environments" in found.parts


def from_table(table):
    return lambda: gym.wrappers.TransformReward(Counting(), lambda _: float(table["price"].sum() or pd.read_csv("x")))


def test_different_settings_are_never_mixed(tmp_path, monkeypatch):
    def request(price=3.0, rate=0.01):
        return {
            "env": {"shop": from_table(pd.DataFrame({"price": [1.0, 2.0, price]}))},
            "algo_kwargs": {"a2c": {"learning_rate": lambda progress: rate * progress}},
        } | {"algos": "a2c", "steps": 20, "seeds": 1, "out": tmp_path}

    monkeypatch.setattr(fingerprint, "of_environments", lambda *_: [fingerprint.Fingerprint({}, set(), {})])
    assert compare(**request()).summary["final_return"].tolist() == [60]
    assert compare(**request()).notes[0].startswith("Reused")
    changes = [{"steps": 30}, {"steps": 30, "algos": "ppo", "algo_kwargs": {}}, {"n_envs": 2}, {"flatten": True}]
    for change in [request(price=4.0), request(rate=0.02), *changes]:
        with pytest.raises(CompareError, match="different settings"):
            compare(**request() | change)


def test_functions_classes_and_objects_are_told_apart_by_what_they_hold():
    def recursive(size):
        class Node:
            width = size

            def again(self):
                return Node, super().__repr__()

        return Node

    for make in (recursive, lambda size: recursive(size)(), lambda size: functools.partial(print, pd.Series([size]))):
        assert describe(make(1)) == describe(make(1)) != describe(make(2))


def test_a_large_or_cyclic_value_is_described():
    class Node:
        pass

    nodes = [Node() for _ in range(30)]
    for node in nodes:
        node.neighbours, node.table = set(nodes), pd.DataFrame({"a": range(20_000), "b": 1.0})
    assert describe(lambda: nodes) == describe(lambda: nodes)


def test_sampling_a_space_does_not_change_a_description():
    env = type("Env", (gym.Env,), {"observation_space": gym.spaces.Box(0, 1, (2,))})
    before = describe(env)
    env.observation_space.sample()
    assert describe(env) == before


SCRIPT = """
import dataclasses, importlib.util, sys, types
import gymnasium as gym, numpy as np
sys.modules["torch"] = types.SimpleNamespace(Tensor=type("Tensor", (), {}), device=complex, dtype=complex)
spec = importlib.util.spec_from_file_location("describe", sys.argv[1])
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

NAMES, NOISE, TABLE = {"a", "b", "c", "d"}, np.random.default_rng(), np.arange(3)

@dataclasses.dataclass
class Mine(gym.Env):
    size: int = 3
    def step(self, action):
        return TABLE, NOISE.normal(), action in {"x", "y", "z"}, action in NAMES, {}

print(module.describe(lambda: Mine()))
"""


def test_a_scripts_own_environment_has_one_description_in_every_process():
    file = sys.modules[describe.__module__].__file__
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", "\n" * seed + SCRIPT, file], env=os.environ | {"PYTHONHASHSEED": str(seed)}
        )
        for seed in (1, 2)
    )
    assert first == second and first.startswith(b"__main__.<lambda>#")
