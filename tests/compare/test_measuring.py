"""What a run records."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import TRPO
from sb3_trust.compare import compare, load, plots, recorder
from tests.compare.environments import Counting, Forbidding

pytestmark = pytest.mark.usefixtures("quick")


class Limited(A2C):
    def __init__(self, *args, cost_limit=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.cost_limit = cost_limit

    def learn(self, steps):
        return super().learn(steps, log_interval=1)


def test_info_keys_costs_limits_logs_and_arguments(tmp_path, monkeypatch):
    figures = {}
    monkeypatch.setattr(plots, "save", lambda figure, path: figures.update({path.name: figure}))
    kwargs = {"n_steps": 50, "cost_limit": {"height": lambda progress: 40 + progress}, "learning_rate": lambda x: x}
    result = compare(
        Counting,
        {"limited": Limited, "free": "a2c"},
        200,
        seeds=1,
        out=tmp_path,
        algo_kwargs={"limited": kwargs, "free": {"n_steps": 25, "n_envs": 2}},
        info_keys=["height:max", "height:mean", "height:min", "height:last", "note"],
        eval_episodes=3,
    )
    free, limited = result.summary.to_dict("records")
    expected = {"info/cost": 5, "info/height": 45, "info/height:max": 9, "info/height:mean": 4.5}
    expected |= {"info/height:min": 0, "info/height:last": 9, "eval_success_rate": 1 / 3, "eval_info/cost": 5}
    for row in (free, limited):
        assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert (limited["success_rate"], limited["limit/height"]) == (0.5, 40)
    assert result.notes == ["2 of 2 runs have no number for info['note']."]
    assert "| height | Limit on height |" in result.report.read_text()
    assert [line.get_ydata()[-1] for line in figures["info_height_vs_steps.png"].axes[0].lines] == [45, 45, 40]

    log = pd.read_csv(tmp_path / "training.csv").query("algo == 'limited'")
    assert log["steps"].tolist() == [50, 100, 150, 200]
    assert log["train/learning_rate"].tolist() == [0.75, 0.5, 0.25, 0]
    assert "| n_steps | 25 | 50 |" in result.report.read_text()
    assert "| gamma | 0.99 | 0.99 |" in result.report.read_text()


def test_evaluation_does_not_disturb_training_and_plays_the_weights_of_its_time(tmp_path):
    def run(name, steps, **kwargs):
        request = {"algo_kwargs": {"trpo": {"n_steps": 128}}, "normalize": True, "save_models": True}
        compare("CartPole-v1", "trpo", steps, seeds=[3], out=tmp_path / name, **request, **kwargs)
        (file,) = tmp_path.glob(f"{name}/models/*.zip")
        return load(tmp_path / name)[0], TRPO.load(file)

    plain, plain_model = run("plain", 512)
    watched, model = run("watched", 512, eval_episodes=2, eval_points=4)
    assert (watched["return_sums"], watched["logs"]) == (plain["return_sums"], plain["logs"])
    th.testing.assert_close(model.policy.state_dict(), plain_model.policy.state_dict(), rtol=0, atol=0)
    assert watched["evaluations"]["steps"] == [128, 256, 384, 512]
    assert len(set(watched["evaluations"]["return"])) > 1

    (file,) = tmp_path.glob("watched/models/*.pkl")
    env = VecNormalize.load(file, make_vec_env("CartPole-v1", seed=3 + 2**31))
    assert env.gamma == model.gamma == watched["arguments"]["gamma"]
    env.training = False
    returns, observation = [], env.reset()
    while len(returns) < 2:
        observation, _, _, (info,) = env.step(model.predict(observation, deterministic=True)[0])
        returns += [info["episode"]["r"]] if "episode" in info else []
    assert watched["evaluations"]["return"][-1] == np.mean(returns)


def test_the_clock_stops_while_weights_are_copied(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(recorder.time, "perf_counter", lambda: now[0])
    env = recorder.Recorder(make_vec_env(Counting), {}, budget=200)
    env.start(at_mark=lambda: now.__setitem__(0, now[0] + 1000))
    env.reset()
    for _ in range(200):
        now[0] += 1
        env.step(np.zeros(1))
    assert env.elapsed == list(range(2, 201, 2))


@pytest.mark.parametrize("policy", ["MaskableMlpPolicy", "MaskableMlpLstmPolicy"])
def test_masks_are_used_in_evaluation(policy, tmp_path):
    kwargs = {"trpo": {"policy": policy, "n_steps": 64}}
    result = compare(Forbidding, "trpo", 64, seeds=1, out=tmp_path, algo_kwargs=kwargs, eval_episodes=2)
    assert result.summary["eval_return"].tolist() == [5]


def test_sac_with_an_environments_arguments_and_wrappers(tmp_path):
    result = compare(
        "Pendulum-v1",
        "sac",
        40,
        seeds=1,
        out=tmp_path,
        algo_kwargs={"sac": {"learning_starts": 36, "batch_size": 4, "policy_kwargs": {"net_arch": [4]}}},
        env_kwargs={"max_episode_steps": 4},
        wrappers=[("TransformReward", {"func": lambda _: 1.0}), lambda env: gym.wrappers.TransformReward(env, np.exp)],
    )
    assert result.summary["final_return"].tolist() == pytest.approx([4 * np.e])
    assert "train/critic_loss" in load(tmp_path)[0]["logs"]


def test_an_id_whose_entry_point_returns_a_wrapper_with_a_lambda(tmp_path, monkeypatch):
    def entry_point():
        return gym.wrappers.TransformReward(Counting(), lambda reward: 2 * reward)

    monkeypatch.setitem(gym.registry, "Doubled-v0", gym.envs.registration.EnvSpec("Doubled-v0", entry_point))
    assert compare("Doubled-v0", "a2c", 100, seeds=1, out=tmp_path).summary["final_return"].tolist() == [20]


def test_flattening_leaves_out_what_is_not_numbers(tmp_path):
    class Mission(gym.Space):
        def contains(self, value):
            return True

    def make():
        space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (3, 3, 3), np.uint8), mission=Mission())
        return gym.wrappers.TransformObservation(
            Counting(), lambda _: {"image": np.ones((3, 3, 3), np.uint8), "mission": "go"}, space
        )

    with pytest.warns(UserWarning, match="mission"):
        compare(make, "a2c", 20, seeds=1, out=tmp_path, flatten=True, save_models=True)
    assert A2C.load(next(tmp_path.glob("models/*.zip"))).observation_space.shape == (27,)


def test_an_environment_whose_episodes_never_end_is_left_out_of_the_aggregate(tmp_path):
    class Endless(Counting):
        def step(self, action):
            return np.zeros(1, np.float32), 1.0, False, False, {}

    result = compare([Counting, Endless], "a2c", 20, seeds=1, out=tmp_path, eval_episodes=1)
    assert result.summary["eval_return"].tolist() == [1, 10_000]
    assert result.summary["final_return"].isna().tolist() == [False, True]
    assert result.aggregate["tasks"].tolist() == [1]
