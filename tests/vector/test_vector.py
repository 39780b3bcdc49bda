"""Gymnasium's vector environments, against a DummyVecEnv of the same environment."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics, TransformReward
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

from sb3_trust import TRPO, EvalCallback, GymnasiumVecEnv, evaluate_policy
from sb3_trust.rollout.buffers import read
from sb3_trust.vector.infos import BatchedInfos
from tests.hybrid.support import SPACES, StrictMasked
from tests.support import OBSERVATIONS, VECTOR, Each, Toy, collect, log, make, same, shake, weights

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class Scripted(Toy):
    """Nothing depends on the actions, so any way of stepping it gives the same stream. It notes what it was given."""

    def __init__(self, observation_space=VECTOR):
        super().__init__(observation_space, horizon=6)
        self.actions = []

    def action_masks(self):
        return np.arange(3) != self.time % 3 if self.time < 6 else np.zeros(3, bool)

    def step(self, action):
        self.actions.append(action)
        observation, reward, terminated, truncated, _ = super().step(0)
        return observation, reward, terminated, truncated, {"cost": 2 * reward, "is_success": reward > 0}


Costly = functools.partial(TRPO, cost_limit=100.0)


def vector(name, factory=Scripted):
    """Behind a wrapper, a next-step environment cannot be reset singly, just as a natively batched one cannot."""
    mode = {"same": SAME, "disabled": DISABLED}.get(name.split()[0], NEXT)
    env = (AsyncVectorEnv if "async" in name else SyncVectorEnv)([factory] * 3, copy=False, autoreset_mode=mode)
    wrappers = {"lagging": VectorWrapper, "recorded": RecordEpisodeStatistics, "listed": DictInfoToList}
    return functools.reduce(lambda env, word: wrappers.get(word, lambda x: x)(env), name.split(), env)


def collected(env, callback=None, policy="MaskableMlpPolicy", **kwargs):
    return collect(shake(make(Costly, policy=policy, env=env, n_steps=40, **kwargs)), callback)


def assert_same_data(model, reference):
    fields = ["observations", "episode_starts", "action_masks", "values", "rewards", "advantages"]
    fields += [name for name in vars(reference.rollout_buffer) if "_states_" in name]
    close = functools.partial(th.testing.assert_close, atol=2e-5, rtol=1e-5)
    close(*([getattr(each.rollout_buffer, name) for name in fields] for each in (model, reference)))
    close(*(each._collected._replace(acted=None) for each in (model, reference)))
    assert reference._collected.truncated.any()
    assert (reference._collected.dones & ~reference._collected.truncated).any()
    assert model.num_timesteps == reference.num_timesteps
    episodes = [{(round(float(x["r"]), 3), x["l"]) for x in each.ep_info_buffer} for each in (model, reference)]
    assert episodes[0] >= episodes[1]
    assert len(episodes[0]) == len(model.ep_info_buffer) == len(model.ep_success_buffer) <= len(episodes[1]) + 3


@pytest.mark.parametrize(
    "name",
    [
        *("next", "same", "disabled", "lagging", "async", "same async"),
        *("recorded", "same recorded", "disabled recorded", "listed", "same listed"),
    ],
)
def test_each_mode_stores_what_a_dummy_vec_env_does(name):
    env = vector(name)
    model, reference = collected(env), collected(make_vec_env(Scripted, 3))
    assert_same_data(model, reference)
    given = [actions[:40] for actions in model.get_env().get_attr("actions")]
    np.testing.assert_array_equal(model.rollout_buffer.actions[..., 0].T, given)
    assert model.env.lags == (name in ("lagging", "recorded", "listed"))
    model.env.close()


@pytest.mark.parametrize("name", ["same", "disabled", "lagging"])
@pytest.mark.parametrize(
    ("policy", "observation"),
    [
        ("MaskableMultiInputPolicy", OBSERVATIONS["dict"]),
        ("MaskableMlpPolicy", OBSERVATIONS["discrete"]),
        ("MaskableMlpLstmPolicy", VECTOR),
        ("MaskableCnnPolicy", spaces.Box(0, 255, (36, 36, 1), np.uint8)),
    ],
)
def test_other_observations_and_memory(name, policy, observation):
    factory = functools.partial(Scripted, observation)
    models = [
        make(Costly, policy=policy, env=env, n_steps=40) for env in (vector(name, factory), make_vec_env(factory, 3))
    ]
    assert_same_data(*map(collect, models))


@pytest.mark.parametrize("name", ["same", "lagging"])
def test_sb3s_wrappers_go_around_it(name):
    def wrapped(env):
        return VecFrameStack(VecNormalize(env, training=False, clip_obs=1.0), 3)

    assert_same_data(collected(wrapped(GymnasiumVecEnv(vector(name)))), collected(wrapped(make_vec_env(Scripted, 3))))


def test_callbacks_see_rows_without_reset_steps_and_can_edit_them(fast_path):
    def run(env):
        seen = []

        def step(callback):
            own = callback.locals
            assert type(own["infos"]) is list
            infos = [(x["cost"], x["TimeLimit.truncated"], "episode" in x) for x in own["infos"]]
            seen.append([own["obs_tensor"].cpu().numpy().copy(), own["new_obs"].copy(), own["dones"].copy(), infos])
            own["rewards"] += 1

        return collected(env, Each(step), fast_path=fast_path), seen

    (model, seen), (reference, expected) = run(vector("lagging")), run(make_vec_env(Scripted, 3))
    np.testing.assert_equal(seen, expected)
    assert_same_data(model, reference)


def test_a_callback_that_only_looks_changes_nothing():
    first, second = (make(env=gym.make_vec("CartPole-v1", 4)).learn(512, each) for each in (None, Each()))
    assert same(weights(first), weights(second))


def test_every_sample_of_a_native_environment_is_a_real_transition():
    model, single = make(env=gym.make_vec("CartPole-v1", 8, max_episode_steps=12), n_steps=13), gym.make("CartPole-v1")
    single, ends = single.unwrapped, 0
    for _ in range(4):  # Rollouts also begin on reset steps.
        buffer, known = collect(model).rollout_buffer, model._collected
        following = np.concatenate([buffer.observations[1:], known.next_observations[None]])
        assert np.abs(following[known.dones]).max() <= 0.05
        following[known.truncated] = np.reshape(known.final_observations, (-1, 4))
        for place in np.ndindex(13, 8):
            single.state, single.steps_beyond_terminated = buffer.observations[place], None
            observation, reward, terminated, *_ = single.step(int(buffer.actions[place][0]))
            assert (reward, terminated) == (known.rewards[place], known.dones[place] and not known.truncated[place])
            assert terminated or np.allclose(observation, following[place], atol=1e-5)
        ends += known.truncated.sum()
    assert ends > 8
    assert all(episode["r"] == episode["l"] <= 12 for episode in model.ep_info_buffer)


def test_a_replay_goes_on_across_the_steps_that_were_left_out():
    """With a critic that does not change, each rollout's TD errors are the same in a later replay."""
    model, errors = make(env=vector("lagging"), n_steps=25, n_critic_rollouts=4), []
    for _ in range(4):
        replay = model.learn(1, reset_num_timesteps=False)._replay
        values = replay.rollout(read(model.rollout_buffer, model.device), 1).observations.sum(1)
        errors.append(replay.errors(replay.rewards["reward"], values, 0.9))
    np.testing.assert_allclose(errors[-1], np.concatenate([each[-25:] for each in errors]), atol=1e-6)


def test_infos_are_made_only_where_episodes_end(monkeypatch):
    made, make_info = [], BatchedInfos._make
    model = collect(make(env=gym.make_vec("CartPole-v1", 64), n_steps=32, stats_window_size=10_000))
    before = len(model.ep_info_buffer)
    monkeypatch.setattr(BatchedInfos, "_make", lambda self, env: made.append(env) or make_info(self, env))
    collect(model)
    assert abs(len(made) - (len(model.ep_info_buffer) - before)) < 10 < len(made)


def test_training_evaluating_and_loading(cls, tmp_path):
    callback = EvalCallback(gym.make_vec("CartPole-v1", 4), eval_freq=32 * 10, verbose=0)
    model = cls("MlpPolicy", gym.make_vec("CartPole-v1", 32), seed=0).learn(10 * 1024, callback)
    assert callback.last_mean_reward > 100
    model.save(tmp_path / "model")
    loaded = cls.load(tmp_path / "model", gym.make_vec("CartPole-v1", 8)).learn(1)
    assert loaded.num_timesteps == 8 * loaded.n_steps > 8 * model.n_steps
    rewards, lengths = evaluate_policy(loaded, gym.make_vec("CartPole-v1", 3), 3, return_episode_rewards=True)
    assert rewards == lengths


@pytest.mark.parametrize("name", ["same", "lagging"])
@pytest.mark.parametrize("space", ["nested", "start"])
def test_hybrid_actions_with_masks(name, space):
    env = vector(name, lambda: StrictMasked(VECTOR, SPACES[space]))
    model = make(policy="MaskableMlpPolicy", env=env).learn(1).learn(1, Each())
    assert log(model, "kl_divergence_loss") > 0
    assert len(evaluate_policy(model, env, 4, return_episode_rewards=True)[0]) == 4


def test_wide_bounds_are_tried_out_on_real_steps():
    class Reaching(Toy):
        def step(self, action):
            return super().step(-abs(action - 300) / 100)

    model = make(env=vector("lagging", lambda: Reaching(VECTOR, spaces.Box(-500, 500), 4)), n_steps=256).learn(1)
    assert model.policy.log_std.exp().item() > 100


def test_the_environments_own_statistics_are_preferred():
    env = TransformReward(RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 4)), lambda reward: 5 * reward + 1)
    model = collect(make(env=env))
    assert (model._collected.rewards == 6).all()
    assert {episode["r"] - episode["l"] for episode in model.ep_info_buffer} == {0}


def test_an_episode_may_terminate_on_an_observation_that_is_not_finite():
    def blow_up(observations, rewards, terminated, *rest):
        return np.where(terminated[:, None], np.nan, observations), rewards, terminated, *rest

    assert_same_data(collected(Faulty("next", blow_up, autoreset_mode=NEXT)), collected(make_vec_env(Scripted, 3)))


def test_a_list_of_infos_from_a_wrapper():
    with pytest.warns(UserWarning, match="already wrapped"):
        model = collected(VecMonitor(GymnasiumVecEnv(vector("lagging"))))
    np.testing.assert_allclose(model._collected.costs["cost"], 2 * model._collected.rewards, rtol=1e-6)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_atari(mode):
    ale_py = pytest.importorskip("ale_py")
    kwargs = {"img_height": 36, "img_width": 36, "num_threads": 1, "max_num_frames_per_episode": 60, "noop_max": 1}
    env = ale_py.AtariVectorEnv("pong", 2, autoreset_mode=mode, **kwargs)
    model = collect(make(policy="CnnPolicy", env=env, n_steps=32))
    assert [episode["l"] for episode in model.ep_info_buffer] == [15] * 4
    assert model._collected.truncated.nonzero()[0].tolist() == [14, 14, 29, 29]
    assert not np.array_equal(model._collected.final_observations[0], model.rollout_buffer.observations[15, 0])


def test_attributes_and_methods_are_reached():
    inner, native = GymnasiumVecEnv(vector("lagging")), GymnasiumVecEnv(gym.make_vec("CartPole-v1", 2))
    inner.set_attr("horizon", 4, indices=[1])
    native.set_attr("gravity", 3.0)
    assert (inner.get_attr("horizon"), native.get_attr("gravity")) == ([6, 4, 6], [3.0, 3.0])
    assert (inner.has_attr("action_masks"), native.has_attr("action_masks")) == (True, False)
    with pytest.raises(ValueError, match="omit `indices`"):
        native.set_attr("gravity", 1.0, indices=0)


class Faulty(VectorWrapper):
    def __init__(self, name, edit, **metadata):
        super().__init__(vector(name))
        self.edit, self.metadata = edit, metadata

    def step(self, actions):
        return self.edit(*super().step(actions))


def test_a_mode_that_is_not_declared_is_recognised():
    for name in ("next", "same"):
        assert_same_data(collected(Faulty(name, lambda *step: step)), collected(make_vec_env(Scripted, 3)))


@pytest.mark.parametrize(
    ("name", "mode", "edit", "message"),
    [
        ("same", SAME, lambda *step: (*step[:4], {"cost": np.ones(3)}), "no 'final_obs'"),
        ("next", NEXT, lambda *step: (*step[:3], np.ones(3, bool), step[4]), "should have reset it"),
        ("next", NEXT, lambda *step: (step[0][:2], *step[1:]), r"must have shape \(3, 3\)"),
        ("next", NEXT, lambda *step: (step[0], step[1] * [1, np.nan, 1], *step[2:]), "reward .* in environment 1"),
        ("next", NEXT, lambda *step: (*step[:4], {"other": np.ones(3)}), r"info\['cost'\] .* is missing"),
        ("next", "sometimes", None, "AutoresetMode"),
    ],
)
def test_a_faulty_environment_is_named(name, mode, edit, message):
    with pytest.raises(ValueError, match=message):
        collected(Faulty(name, edit, autoreset_mode=mode))
