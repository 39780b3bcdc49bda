"""Stored runs: the folder that commit 5f79d97 wrote, exported files, and damage."""

import csv
import json
import pathlib
import shutil

import pandas as pd
import pytest
from stable_baselines3.common.utils import LinearSchedule

from sb3_trust.__main__ import main
from sb3_trust.compare import CompareError, compare, export, load, report

pytestmark = pytest.mark.usefixtures("quick")
FORMAT_1 = pathlib.Path(__file__).parent.parent / "fixtures" / "format_1_comparison"


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "old")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("runs/*.json")}


def test_format_1_gives_the_figures_that_it_gave_then(old, capsys):
    assert main(["compare", "--out", str(old), "--baseline", "a2c"]) == 0
    assert "Probability of beating a2c" in capsys.readouterr().out
    for name in ("summary.csv", "runs.csv"):
        then = pd.read_csv(FORMAT_1 / name)
        pd.testing.assert_frame_equal(pd.read_csv(old / name)[then.columns], then)
    assert contents(old) == contents(FORMAT_1)


def test_format_1_keeps_every_field():
    stored = sorted(
        map(json.loads, contents(FORMAT_1).values()), key=lambda run: (run["env"], run["algo"], run["seed"])
    )
    for before, after in zip(stored, load(FORMAT_1), strict=True):
        assert (before.pop("format"), after["format"]) == (1, 2)
        assert after["evaluations"] == {"steps": [400], "return": [before.pop("eval_return")]}
        assert before.pop("settings").keys() <= after["settings"].keys()
        assert before.items() <= after.items()


def test_a_format_1_folder_is_extended(old):
    def schedule(progress):
        return 0.02 * progress

    schedule.__module__, schedule.__qualname__ = "__main__", "<lambda>"
    kwargs = {"trpo": {"n_steps": 128, "target_kl": schedule}, "a2c": {"learning_rate": LinearSchedule(1e-3, 0, 1)}}
    result = compare("CartPole-v1", ["a2c", "trpo"], 400, [1, 2], out=old, algo_kwargs=kwargs, eval_episodes=2)
    runs = {(run["algo"], run["seed"]): "migrated_from" in run for run in load(old) if run["env"] == "CartPole-v1"}
    # The peer's runs stand, unless this machine has other versions. Ours were trained by other code.
    peers_stand = any(
        note.startswith("Reused: a2c on CartPole-v1, seed 1 (stored in format 1") for note in result.notes
    )
    assert peers_stand or "the version of" in " ".join(result.notes)
    assert (runs["a2c", 1], runs["a2c", 2], runs["trpo", 1], ("trpo", 0) in runs) == (peers_stand, False, False, False)
    assert "The runs of trpo come from 2 versions of sb3_trust's code." in result.notes
    assert contents(FORMAT_1).items() <= (contents(old) | contents(old / "outdated" / "1")).items()


def test_an_exported_file_reports_as_its_folder_does_and_later_sources_win(old, tmp_path):
    file = tmp_path / "suite.jsonl"
    export(old, file)
    assert load(file) == load(old) and len(file.read_text().splitlines()) == 8
    for path in old.glob("runs/*.json"):
        if not path.name.startswith("counting_trpo_1"):
            path.unlink()
    export([file, old], file)
    for _ in range(2):
        assert report(file, out=tmp_path / "report").summary["seeds"].tolist() == [2, 2, 2, 1]
    with (tmp_path / "report" / "aggregate.csv").open() as table:
        assert [row["runs"] for row in csv.DictReader(table)] == ["4", "3"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "counting_trpo_0.*cannot be read"),
        (lambda text: text.replace('"format":1', '"format":3'), "newer sb3_trust"),
        (lambda text: text.replace('"episodes":[0,', '"episodes":['), "incomplete"),
        (lambda text: text.replace('"steps":400', '"steps":500'), "different settings"),
    ],
)
def test_a_damaged_result_is_named(old, damage, message):
    (path,) = old.glob("runs/counting_trpo_0*")
    path.write_text(damage(path.read_text()))
    with pytest.raises(CompareError, match=message):
        load(old)


def test_another_programs_files_are_not_overwritten(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(CompareError, match="from something else"):
        report(FORMAT_1, out=tmp_path)
