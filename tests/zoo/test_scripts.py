"""Against the real RL Zoo."""

import pickle

import gymnasium as gym
import optuna
import pytest
import sb3_contrib
from rl_zoo3 import ALGOS

from sb3_trust.zoo import register, registration
from tests.compare.environments import Forbidding


@pytest.mark.parametrize("algo", registration.ALGORITHMS)
def test_train_continue_and_enjoy_with_one_gamma(algo, zoo, tmp_path, capsys):
    train = f"train --algo {algo} --env CartPole-v1 -n 128 --eval-freq 100 --eval-episodes 1 --seed 0"
    train += " -params n_steps:128 normalize:True"
    zoo(train)
    zoo(f"{train} gamma:0.9 -i logs/{algo}/CartPole-v1_1/CartPole-v1.zip")
    folders = [tmp_path / f"logs/{algo}/CartPole-v1_{run}" for run in (1, 2)]
    first, second = (ALGOS[algo].load(folder / "CartPole-v1.zip") for folder in folders)
    assert second._n_updates > first._n_updates > 0
    gammas = [pickle.loads((folder / "CartPole-v1/vecnormalize.pkl").read_bytes()).gamma for folder in folders]
    assert gammas == [first.gamma, 0.9]
    zoo(f"enjoy --algo {algo} --env CartPole-v1 -f logs --no-render -n 501")
    assert "Mean reward" in capsys.readouterr().out


def test_plots(zoo, tmp_path):
    zoo("train --algo npg -n 256 --eval-freq 100 --eval-episodes 2 --seed 0 -params n_steps:128")
    zoo("plot_train -a npg -e CartPole-v1 -f logs -w 5")
    zoo("all_plots -a npg -e CartPole-v1 -f logs -l ours --no-display -o results")
    assert (tmp_path / "results.pkl").exists()


@pytest.mark.parametrize("algo", ["trust_trpo", "kl_ppo"])
def test_optimize_and_then_train_a_trial(algo, zoo, tmp_path, monkeypatch):
    cls, gammas = registration.ALGORITHMS[algo], []

    def train(model):
        gammas.append((model.gamma, model.get_vec_normalize_env().gamma))

    monkeypatch.setattr(cls, "train", train)
    monkeypatch.setattr(
        optuna.Trial,
        "suggest_int",
        lambda trial, name, low, _, real=optuna.Trial.suggest_int: real(trial, name, low, low),
    )
    study = f"train --algo {algo} -n 100 --storage study.log --study-name s --seed 0 -params normalize:True"
    zoo(f"{study} -optimize --n-trials 2 --n-evaluations 1 --eval-episodes 1 --no-optim-plots")
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    trials = optuna.load_study(study_name="s", storage=storage).trials
    assert gammas == [(1 - trial.params["one_minus_gamma"],) * 2 for trial in trials]
    zoo(f"{study} --trial-id 1")
    (path,) = tmp_path.glob(f"logs/{algo}/*/CartPole-v1.zip")
    model = cls.load(path)
    assert model.target_kl == trials[1].params["target_kl"]
    assert model.batch_size <= model.n_steps * model.n_envs


def test_a_masked_policy_never_plays_an_illegal_action(zoo, monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Forbidding-v0", gym.envs.registration.EnvSpec("Forbidding-v0", Forbidding))
    train = "train --algo trust_trpo --env Forbidding-v0 -n 64 --seed 0 -params n_steps:64 policy:'MaskableMlpPolicy'"
    zoo(f"{train} normalize:True frame_stack:2 --eval-freq 30")
    assert "episode_reward=5.00" in capsys.readouterr().out
    zoo("enjoy --algo trust_trpo --env Forbidding-v0 -f logs --no-render -n 20")
    assert "Mean reward: 5.00" in capsys.readouterr().out
    monkeypatch.setitem(registration.hyperparams_opt.HYPERPARAMS_SAMPLER, "trust_trpo", lambda *_: {})
    zoo(f"{train} -optimize --n-trials 1 --n-evaluations 1 --no-optim-plots")
    assert "Value:  5.0" in capsys.readouterr().out


def test_registering_leaves_trpo_to_contrib():
    register()
    register()
    assert ALGOS["trpo"] is sb3_contrib.TRPO
