"""Against the real RL Zoo."""

import sys

import gymnasium as gym
import matplotlib
import optuna
import pytest
import sb3_contrib
import yaml
from rl_zoo3 import ALGOS
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust.__main__ import main
from sb3_trust.zoo import register, registration
from tests.support import VECTOR, Toy

matplotlib.use("agg")


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    return lambda command: main(["zoo", *command.split()])


@pytest.mark.parametrize("algo", registration.ALGORITHMS)
def test_train_continue_enjoy_and_plot(algo, zoo, tmp_path, capsys):
    train = f"train --algo {algo} --env CartPole-v1 -n 4096 --eval-freq 2000 --eval-episodes 2 --seed 0"
    zoo(train)
    zoo(f"{train} -i logs/{algo}/CartPole-v1_1/CartPole-v1.zip")
    first, second = (ALGOS[algo].load(f"logs/{algo}/CartPole-v1_{run}/CartPole-v1.zip") for run in (1, 2))
    assert second._n_updates == 2 * first._n_updates > 0
    zoo(f"enjoy --algo {algo} --env CartPole-v1 -f logs --no-render -n 600")
    assert "Mean reward" in capsys.readouterr().out
    zoo(f"plot_train -a {algo} -e CartPole-v1 -f logs -w 5")
    zoo(f"all_plots -a {algo} -e CartPole-v1 -f logs -l ours --no-display -o results")
    assert (tmp_path / "results.pkl").exists()


@pytest.mark.parametrize("algo", registration.ALGORITHMS)
def test_optimize_and_then_train_a_trial(algo, zoo, tmp_path):
    study = f"train --algo {algo} --env Pendulum-v1 -n 300 --storage sqlite:///study.db --study-name s --seed 0"
    zoo(f"{study} -optimize --n-trials 2 --n-evaluations 1 --eval-episodes 1 --no-optim-plots")
    trials = optuna.load_study(study_name="s", storage="sqlite:///study.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 2
    zoo(f"{study} --trial-id 1")
    (path,) = tmp_path.glob(f"logs/{algo}/*/Pendulum-v1.zip")
    model = ALGOS[algo].load(path)
    assert model.target_kl == trials[1].params["target_kl"]
    assert model.batch_size <= model.n_steps * model.n_envs


def test_a_users_file_with_a_schedule_and_yamls_textual_numbers(zoo, tmp_path):
    entries = ["policy: MlpPolicy", "n_timesteps: 1e2", "n_steps: 128", "target_kl: lin_0.02", "learning_rate: 1e-4"]
    (tmp_path / "mine.yml").write_text("\n  ".join(["default:", *entries, "kl_coef: 3e0", "clip_range: null"]))
    zoo("train --algo kl_ppo -conf mine.yml")
    model = ALGOS["kl_ppo"].load("logs/kl_ppo/CartPole-v1_1/CartPole-v1.zip")
    assert (model.target_kl(0.5), model.lr_schedule(1), model.clip_range) == (0.01, 1e-4, None)


def test_registering_leaves_trpo_to_contrib():
    register()
    register()
    assert ALGOS["trpo"] is sb3_contrib.TRPO


@pytest.mark.parametrize("algo", registration.ALGORITHMS)
def test_every_shipped_entry_builds(algo):
    entries = yaml.safe_load(registration.HYPERPARAMS.read_text())
    assert {"default", "atari", "CartPole-v1", "Ant-v5"} <= entries.keys() <= {"default", "atari", *gym.registry}
    cls = registration.ALGORITHMS[algo]
    for entry in entries.values():
        kwargs = registration._parsed(entry, cls)
        space = gym.spaces.Box(0, 255, (1, 36, 36), "uint8") if entry["policy"] == "CnnPolicy" else VECTOR
        env = make_vec_env(Toy, entry.get("n_envs", 1), env_kwargs={"observation_space": space, "action_space": VECTOR})
        cls(
            env=env,
            **{k: v for k, v in kwargs.items() if k not in ("n_timesteps", "n_envs", "env_wrapper", "frame_stack")},
        )
