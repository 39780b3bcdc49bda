"""Real ranks, on loopback. The script that they run is ``ranks.py``."""

import os
import pathlib
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch as th

from sb3_trust import TRPO
from sb3_trust.distributed.world import select_gpu
from tests.distributed import ranks
from tests.support import ALGORITHMS, make, same

ROOT = pathlib.Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("distributed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """One torchrun launch plays every scenario, since starting it takes longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "-m", "tests.distributed.ranks", "all", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return folder, done.stdout, [th.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]


def both(launch, name):
    return [results[name] for results in launch[2]]


@pytest.mark.parametrize("cls", ALGORITHMS)
@pytest.mark.parametrize("fast_path", [True, False])
def test_two_ranks_take_the_step_of_one_process(launch, cls, fast_path):
    whole = ranks.one_step(cls, fast_path, slice(None))
    first, second = both(launch, f"step {cls.__name__} {fast_path}")
    assert same(first, second)
    th.testing.assert_close(first, whole, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("cls", ALGORITHMS)
@pytest.mark.parametrize("policy", ranks.POLICIES)
def test_ranks_collect_apart_and_hold_identical_weights(launch, cls, policy):
    first, second = both(launch, f"learn {cls.__name__} {policy}")
    assert same(first["weights"], second["weights"])
    assert not np.array_equal(first["observations"], second["observations"])
    assert first["steps"] == second["steps"] == 256


def test_an_unchanged_script(launch):
    folder, output, _ = launch
    first, second = both(launch, "script")
    assert same(first["statistics"], second["statistics"])
    seen = np.concatenate([first["seen"], second["seen"]])
    np.testing.assert_allclose(first["statistics"], [seen.mean(0), seen.var(0)], atol=1e-4)
    assert first["episodes"] == second["episodes"] == first["own_episodes"] + second["own_episodes"]
    assert output.count("ep_rew_mean") == 2
    assert output.count("New best") >= 1
    assert np.load(folder / "evaluations.npz")["timesteps"].tolist() == [256, 512]
    assert same(TRPO.load(folder / "final").policy.state_dict(), first["weights"])
    assert TRPO.load(folder / "rl_model_400_steps").num_timesteps == 400
    assert first["resumed"] == second["resumed"] == 656


def test_a_stop_on_one_rank_stops_all(launch):
    assert both(launch, "stop") == [(64 + 10, 0, 74 + 128)] * 2


def test_a_nan_on_one_rank_raises_on_all(launch):
    for message, unchanged in both(launch, "nan"):
        assert message.startswith("On rank 1: Non-finite reward")
        assert unchanged


def test_opting_out(launch):
    first, second = both(launch, "independent")
    assert first["steps"] == second["steps"] == 64
    assert not same(first["weights"], second["weights"])


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
def test_a_dead_or_frozen_rank_ends_the_other_with_an_error(signal, tmp_path):
    """Without torchrun, which would stop the survivor itself."""
    env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, "-m", "tests.distributed.ranks", signal, tmp_path]
    survivor, victim = (
        subprocess.Popen(command, cwd=ROOT, env=env | {"RANK": rank, "SB3_TRUST_TIMEOUT": "15"}, stderr=subprocess.PIPE)
        for rank in "01"
    )
    try:
        assert b"collect_rollouts" in survivor.communicate(timeout=200)[1]
        assert survivor.returncode > 0
    finally:
        for process in (survivor, victim):
            process.kill()
            process.communicate()
    assert TRPO.load(tmp_path / "rl_model_128_steps").num_timesteps == 128


def test_a_plain_run_joins_no_group():
    make().learn(64)
    assert not th.distributed.is_initialized()


def test_torchrun_resumes_after_a_restart(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [
        f"--master-port={free_port()}",
        "--max-restarts=1",
        "-m",
        "tests.distributed.ranks",
        "restart",
        tmp_path,
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert TRPO.load(tmp_path / "resumed").num_timesteps == 256


def test_ranks_share_the_gpus_that_there_are(monkeypatch):
    chosen = []
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    for name, function in {"device_count": lambda: 1, "current_device": lambda: 0, "set_device": chosen.append}.items():
        monkeypatch.setattr(th.cuda, name, function)
    select_gpu(th.device("cuda"))
    assert chosen == [0]
