import gymnasium as gym
import pytest
import yaml
from rl_zoo3 import ALGOS
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust import TRPO
from sb3_trust.zoo import registration, values
from tests.compare.environments import Counting


@pytest.fixture
def trained(zoo, tmp_path):
    def train(*entries):
        lines = ["default:", "policy: MlpPolicy", "n_timesteps: 1e2", "n_steps: 128", *entries]
        (tmp_path / "mine.yml").write_text("\n  ".join(lines))
        zoo("train --algo kl_ppo -conf mine.yml --seed 0")
        return ALGOS["kl_ppo"].load("logs/kl_ppo/CartPole-v1_1/CartPole-v1.zip")

    return train


def test_schedules_and_yamls_textual_numbers(trained):
    nested = "policy_kwargs: {optimizer_kwargs: {eps: 1e-7}}"
    model = trained("target_kl: lin_0.02", "learning_rate: 1e-4", "kl_coef: 3e0", "n_envs: '2'", nested)
    assert (model.target_kl(0.5), model.lr_schedule(1), model.n_envs) == (0.01, 1e-4, 2)
    assert model.policy.optimizer.param_groups[0]["eps"] == 1e-7


@pytest.mark.parametrize("null", ["null", "None"])
def test_a_null_is_the_default(null, trained, zoo):
    names = ["learning_rate", "target_kl", "gamma", "clip_range", "ent_coef", "policy_kwargs", "normalize"]
    model = trained(*(f"{name}: {null}" for name in [*names, "frame_stack", "n_envs", "env_wrapper"]))
    default = ALGOS["kl_ppo"]("MlpPolicy", "CartPole-v1", n_steps=128)
    assert (model.lr_schedule(1), model.target_kl, model.ent_coef) == (default.lr_schedule(1), default.target_kl, 0)
    zoo("enjoy --algo kl_ppo -f logs --no-render -n 2")


@pytest.mark.parametrize("entry", ["learning_rate: const_0.001", "target_kl: lin_", "n_envs: 2.5", "frame_stack: 1,5"])
def test_a_wrong_value_is_named(entry, trained):
    with pytest.raises(ValueError, match=entry.partition(":")[0]):
        trained(entry)


def test_an_environments_arguments_stay_as_they_are():
    entry = {"env_kwargs": {"level": "1", "mode": "none"}, "normalize": "false", "use_sde": "True"}
    assert values.typed(entry, TRPO) == entry | {"normalize": False, "use_sde": True}


@pytest.mark.parametrize("cls", registration.ALGORITHMS.values())
def test_every_shipped_entry_builds(cls):
    entries = yaml.safe_load(registration.HYPERPARAMS.read_text())
    assert {"default", "atari", "CartPole-v1", "Ant-v5"} <= entries.keys() <= {"default", "atari", *gym.registry}
    for entry in entries.values():
        kwargs, vector = values.with_schedules(values.typed(entry, cls), cls), gym.spaces.Box(-1, 1, (2,))
        space = gym.spaces.Box(0, 255, (1, 36, 36), "uint8") if entry["policy"] == "CnnPolicy" else vector
        env = type("Env", (Counting,), {"observation_space": space, "action_space": vector})
        zoos = ("n_timesteps", "n_envs", "env_wrapper", "frame_stack")
        cls(env=make_vec_env(env, entry.get("n_envs", 1)), **{k: v for k, v in kwargs.items() if k not in zoos})
