"""The collector against the torch policy, and against SB3's contract with callbacks."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from torch import nn

from sb3_trust import TRPO
from sb3_trust.compat import stock
from sb3_trust.rollout.data import Rollout
from tests.support import (
    DEVICE,
    HEADS,
    OBSERVATIONS,
    Each,
    MaskedToy,
    Reference,
    Toy,
    collect,
    extractor,
    log,
    make,
    same,
    shake,
    weights,
)

SPACES = [(head, "vector") for head in HEADS] + [("discrete", observation) for observation in OBSERVATIONS]
LOCALS = "obs_tensor actions values log_probs clipped_actions new_obs rewards dones infos n_steps env rollout_buffer"


@pytest.mark.parametrize(("head", "observation"), SPACES)
@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.fast_path
def test_stored_values_and_log_probs_are_the_torch_policys(head, observation, watched):
    model = collect(shake(make(TRPO, head, OBSERVATIONS[observation], n_envs=3)), Each() if watched else None)
    assert model._runner
    batch = next(model.rollout_buffer.get())
    actions = batch.actions.flatten() if head == "discrete" else batch.actions
    values, log_probs, _ = model.policy.evaluate_actions(batch.observations, actions)
    th.testing.assert_close(batch.old_values, values.flatten(), atol=1e-5, rtol=1e-5)
    th.testing.assert_close(batch.old_log_prob, log_probs, atol=1e-3, rtol=1e-4)


def test_stored_values_are_right_when_the_rollout_is_cut_into_uneven_chunks(monkeypatch):
    chunks = Rollout.chunks
    monkeypatch.setattr(Rollout, "chunks", lambda rollout, _: chunks(rollout, 7))
    model = collect(shake(make(TRPO, "box", OBSERVATIONS["vector"], n_steps=131)))
    batch = next(model.rollout_buffer.get())
    th.testing.assert_close(batch.old_values, model.policy.predict_values(batch.observations).flatten())


@pytest.mark.parametrize("observation", OBSERVATIONS)
def test_the_buffer_is_sb3s_when_the_policy_is_deterministic(observation, fast_path):
    """Bootstraps on truncation alone, unclipped actions, episode starts and GAE, all at once."""
    kwargs = {"n_envs": 2, "n_steps": 64, "gamma": 0.9, "gae_lambda": 0.9, "policy_kwargs": {"log_std_init": -20}}
    ours = shake(make(TRPO, "box", OBSERVATIONS[observation], fast_path=fast_path, **kwargs), 1.0)
    theirs = make(PPO, "box", OBSERVATIONS[observation], **kwargs)
    ours.policy.action_net.bias.data[0] = 9
    theirs.policy.load_state_dict(weights(ours))
    for name in ("observations", "actions", "rewards", "episode_starts", "values", "advantages", "returns"):
        got, expected = (getattr(collect(model).rollout_buffer, name) for model in (ours, theirs))
        th.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("head", HEADS)
def test_actions_follow_the_policys_distribution(head):
    """Each action's randomized quantile under the torch policy must be uniform."""
    sde = {"sde_sample_freq": 1} if "sde" in head else {}
    model = collect(shake(make(TRPO, head, n_envs=4, n_steps=600, **sde), 0.4))
    reference, rng = Reference(model), np.random.default_rng(0)
    actions = reference.rows(model.rollout_buffer.actions).double()
    with th.no_grad():
        parts = reference()
    if isinstance(parts[0], th.distributions.Normal):
        quantiles = parts[0].cdf(actions.atanh() if model.policy.squash_output else actions).T
    else:
        probs = [part.probs for part in parts]
        probs = [th.stack([1 - p, p], 1) for p in probs[0].T] if head == "multi_binary" else probs
        quantiles = [
            (p.cumsum(1) - p * th.tensor(rng.random(p.shape))).gather(1, chosen.long()[:, None]).flatten()
            for p, chosen in zip(probs, actions.T, strict=True)
        ]
    assert min(stats.kstest(column, "uniform").pvalue for column in quantiles) > 1e-3
    assert np.abs(np.corrcoef(np.array([*quantiles, quantiles[0].roll(1)])) - np.eye(len(quantiles) + 1)).max() < 0.08


@pytest.mark.parametrize("head", ["box", "discrete", "sde"])
def test_a_seed_gives_one_run_whoever_watches(cls, head, fast_path):
    def run(seed, callback=None):
        return weights(make(cls, head, seed=seed, n_envs=2, fast_path=fast_path).learn(256, callback))

    assert same(run(0), run(0, Each()))
    assert not same(run(0), run(1))


@pytest.mark.parametrize(("head", "observation"), SPACES)
def test_locals_have_sb3s_names_types_and_shapes(head, observation):
    def outline(value):
        if isinstance(value, dict):
            return {key: outline(item) for key, item in value.items()}
        return type(value), getattr(value, "shape", None), getattr(value, "dtype", None)

    def seen_by(cls):
        seen = []
        names = [*LOCALS.split(), "n_rollout_steps"]

        def note(callback):
            position = callback.locals["n_steps"], callback.model.rollout_buffer.pos, callback.num_timesteps
            seen.append(
                (position, callback.locals["self"] is callback.model, [outline(callback.locals[n]) for n in names])
            )

        make(cls, head, OBSERVATIONS[observation], n_envs=2).learn(1, Each(note, note))
        return seen

    assert seen_by(TRPO) == seen_by(PPO)


def test_the_locals_of_sb3s_loop_over_environments_are_there(fast_path):
    def seen_by(cls, **kwargs):
        seen = []

        def note(callback):
            seen.append({name: callback.locals.get(name) for name in ("idx", "done", "terminal_obs", "terminal_value")})

        collect(make(cls, "box", n_envs=2, gamma=0.9, policy_kwargs={"log_std_init": 0}, **kwargs), Each(note, note))
        return seen[9:]

    th.testing.assert_close(seen_by(TRPO, fast_path=fast_path), seen_by(PPO))


@pytest.mark.parametrize(("policy", "head"), [*((None, head) for head in HEADS), ("MaskableMlpPolicy", "discrete")])
@pytest.mark.fast_path
def test_callbacks_see_the_distribution_of_their_step(policy, head):
    checked = []

    def check(callback):
        actions, distribution = th.tensor(callback.locals["actions"]), callback.model.policy.action_dist
        log_probs = distribution.log_prob(actions.flatten() if head == "discrete" else actions)
        th.testing.assert_close(log_probs, callback.locals["log_probs"], atol=1e-3, rtol=1e-3)
        checked.append(type(copy.copy(distribution)))

    model = collect(shake(make(TRPO, head, policy=policy, n_envs=2)), Each(check, check))
    assert model._runner and checked == [type(model.policy.action_dist)] * 65


def test_a_callbacks_smallest_edit_to_the_buffer_stays():
    edited = []

    def nudge(callback):
        values = callback.model.rollout_buffer.values
        if callback.n_calls == 9:
            values[3] += 1e-6
            edited.append(values[3, 0])

    assert [collect(shake(make()), Each(nudge)).rollout_buffer.values[3, 0]] == edited


def test_a_vector_environment_of_another_kind_trains(cls):
    class Foreign:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            if name == "unwrapped":
                raise AttributeError(name)
            return getattr(self.inner, name)

    assert make(cls, env=VecMonitor(Foreign(DummyVecEnv([Toy])))).learn(64).num_timesteps == 64


def test_a_changed_forward_in_sb3_leads_to_the_general_path(monkeypatch):
    def halved(self, observations):
        return self.flatten(observations) / 2

    monkeypatch.setattr(FlattenExtractor, "forward", halved)
    model = shake(make()).learn(64)
    assert log(model, "fast_path") == 0
    assert model._runner is None


def test_a_renamed_table_in_torch_leads_to_the_general_path(monkeypatch):
    monkeypatch.setattr(stock, "_GLOBAL_HOOKS", ("_renamed_hooks",))
    assert log(make().learn(64), "fast_path") == 0


def test_callbacks_can_edit_rewards_and_read_the_buffer_mid_rollout(fast_path):
    seen = []

    def step(callback):
        callback.locals["rewards"][:] = 7
        buffer = callback.model.rollout_buffer
        if seen:
            assert (buffer.values[buffer.pos - 1, 0], buffer.log_probs[buffer.pos - 1, 0]) == seen[-1]
        seen.append((callback.locals["values"].item(), callback.locals["log_probs"].item()))

    model = collect(make(env=Toy(horizon=100), fast_path=fast_path), Each(step))
    assert (model.rollout_buffer.rewards == 7).all()


def in_place(policy):
    policy.action_net.bias.data[2] = 50


def new_data(policy):
    policy.action_net.bias.data = th.tensor([0.0, 0, 50])


def new_parameter(policy):
    policy.action_net.bias = nn.Parameter(th.tensor([0.0, 0, 50]))


def new_layer(policy):
    policy.action_net = copy.deepcopy(policy.action_net)
    in_place(policy)


def new_hook(policy):
    policy.action_net.register_forward_hook(lambda module, args, output: output + th.tensor([0, 0, 50]))


@pytest.mark.parametrize("edit", [in_place, new_data, new_parameter, new_layer, new_hook])
def test_changes_to_the_policy_act_at_once(edit):
    model = collect(make(), Each(lambda callback: (callback.n_calls == 32 and edit(callback.model.policy)) or None))
    buffer = model.rollout_buffer
    assert (buffer.actions[32:] == 2).all()
    assert buffer.log_probs[:32] == pytest.approx(-np.log(3), abs=0.1)
    model = make()
    for _ in range(2):
        model.predict(np.zeros((50, 3)))
    edit(model.policy)
    assert (model.predict(np.zeros((50, 3)))[0] == 2).all()


def test_train_takes_advantages_and_returns_from_the_buffer(cls):
    def prefer_zero(callback):
        buffer = callback.model.rollout_buffer
        buffer.advantages[:] = buffer.actions[..., 0] == 0
        buffer.returns[:] = -40

    model = make(cls, learning_rate=0.02).learn(640, Each(rollout_end=prefer_zero))
    assert model.policy.get_distribution(th.zeros(1, 3)).distribution.probs[0, 0] > 0.5
    assert model.policy.predict_values(th.zeros(1, 3)).item() == pytest.approx(-40, abs=2)


def test_an_overridden_forward_a_hook_and_a_custom_buffer_are_called():
    calls = []

    class Policy(ActorCriticPolicy):
        def forward(self, obs, deterministic=False):
            calls.append("forward")
            return super().forward(obs, deterministic)

    class Buffer(RolloutBuffer):
        def add(self, *args):
            calls.append("add")
            super().add(*args)

        def get(self, batch_size=None):
            calls.append("get")
            return super().get(batch_size)

    hooked = make()
    hooked.policy.register_forward_hook(lambda *_: calls.append("hook"))
    models = [model.learn(64) for model in (make(policy=Policy), hooked, make(rollout_buffer_class=Buffer))]
    assert [calls.count(name) for name in ("forward", "hook", "add", "get")] == [64, 64, 64, 1]
    assert [log(model, "fast_path") for model in models] == [0, 0, DEVICE == "cpu"]


def test_a_callback_stops_training_at_once(fast_path):
    model = make(fast_path=fast_path)
    before = weights(model)
    assert model.learn(1000, Each(lambda callback: callback.n_calls < 10)).num_timesteps == 10
    assert same(weights(model), before)


@pytest.mark.parametrize(("frequency", "expected"), [(-1, 1), (16, 5)])
def test_gsde_noise_is_drawn_when_sb3_draws_it(frequency, expected, fast_path):
    model = make(TRPO, "sde", sde_sample_freq=frequency, fast_path=fast_path)
    draws, draw = [], model.policy.reset_noise
    model.policy.reset_noise = lambda n_envs: draws.append(draw(n_envs))
    collect(model)
    assert len(draws) == expected


@pytest.mark.parametrize(("head", "observation"), SPACES)
def test_predict_is_the_policys(head, observation):
    model = shake(make(TRPO, head, OBSERVATIONS[observation], n_envs=3), 1.0)
    for inputs in (model.env.reset(), model.observation_space.sample()):
        expected = model.policy.predict(inputs, deterministic=True)[0]
        got = model.predict(inputs, deterministic=True)[0]
        assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
        np.testing.assert_allclose(got, expected, atol=1e-5)
    assert model.action_space.contains(model.predict(inputs)[0])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros(4), "Unexpected observation shape"),
        (np.full(3, np.nan), "invalid values"),
        ((np.zeros(3), {}), "tuple"),
    ],
)
def test_predict_keeps_sb3s_errors(bad, message):
    model = make().learn(64)
    with pytest.raises(ValueError, match=message):
        model.predict(bad)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MaskableMlpPolicy"])
def test_values_computed_late_are_those_of_each_step(policy):
    late, watched = (collect(shake(make(policy=policy, n_envs=2)), each).rollout_buffer for each in (None, Each()))
    for name in ("actions", "values", "log_probs", "advantages"):
        assert same(getattr(late, name), getattr(watched, name))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.fast_path
def test_a_policy_acts_through_its_own_extractors(head, watched):
    layers = extractor(lambda inputs, width: [nn.Linear(inputs, width), nn.Dropout(0.5)])
    model = shake(make(TRPO, head, n_envs=2, policy_kwargs={"features_extractor_class": layers}))
    seen = []
    buffer = collect(model, Each(lambda c: not seen.append(c.locals["values"])) if watched else None).rollout_buffer
    assert not model._runner.mlp.flat
    inputs = buffer.observations[:, 0].copy()
    if watched:
        th.testing.assert_close(th.stack(seen)[:, 0], model.policy.predict_values(th.tensor(inputs)))
    model.policy.pi_features_extractor.train()  # predict() must put it back, as SB3's does.
    for _ in range(2):
        got = model.predict(inputs[::-1], deterministic=True)[0]
        np.testing.assert_allclose(got, model.policy.predict(inputs[::-1], deterministic=True)[0], atol=1e-5)


def test_flattened_images_are_scaled_as_in_sb3():
    model = collect(make(observation=spaces.Box(0, 255, (1, 4, 4), np.uint8)))
    batch = next(model.rollout_buffer.get())
    th.testing.assert_close(batch.old_values, model.policy.predict_values(batch.observations).flatten())


@pytest.mark.parametrize("head", ["discrete", "multi_discrete", "multi_binary"])
def test_masked_actions_are_never_taken(cls, head, fast_path):
    model = make(cls, head, policy="MaskableMlpPolicy", n_envs=2, fast_path=fast_path).learn(256)
    assert log(model, "fast_path") == fast_path
    batch = next(collect(model).rollout_buffer.get())
    actions = batch.actions.flatten() if head == "discrete" else batch.actions
    log_probs = model.policy.evaluate_actions(batch.observations, actions, batch.action_masks)[1]
    th.testing.assert_close(batch.old_log_prob, log_probs)
    for deterministic in (True, False):
        evaluate_masked(model, Monitor(MaskedToy(action_space=HEADS[head][0])), deterministic=deterministic)


def test_recurrent_collection_is_recurrent_ppos():
    from sb3_contrib import RecurrentPPO

    ours, theirs = (
        make(cls, "box", policy="MlpLstmPolicy", n_envs=2, gamma=0.9, gae_lambda=0.9) for cls in (TRPO, RecurrentPPO)
    )
    theirs.policy.load_state_dict(weights(shake(ours)))
    for model in (ours, theirs):
        th.manual_seed(0)
        collect(collect(model))
    for name in ("actions", "rewards", "advantages", "hidden_states_pi", "cell_states_vf"):
        th.testing.assert_close(getattr(ours.rollout_buffer, name), getattr(theirs.rollout_buffer, name))
    assert ours.predict(np.zeros(3), None, np.ones(1))[1][0].shape == (1, 1, 3)


def test_each_step_has_infos_of_its_own():
    class Reusing(Toy):
        plain, nested = {"count": np.float64(0)}, {"seen": []}

        def step(self, action):
            self.plain["count"] += 1
            self.nested["seen"].append(self.total)
            return *super().step(action)[:2], False, False, self.nested if self.total % 2 else self.plain

    infos, env = [], DummyVecEnv([Reusing])
    collect(make(env=env), Each(lambda callback: infos.append(callback.locals["infos"])))
    assert [infos[1][0]["count"], infos[2][0]["seen"]] == [2, [0, 1, 2]]
    assert type(infos[0]) is type(env.buf_infos) is list


@pytest.mark.parametrize("name", ["vector", "dict"])
def test_the_observations_that_a_callback_keeps_are_its_own(name):
    kept, model = [], make(observation=OBSERVATIONS[name])
    model.learn(64, Each(step=lambda callback: kept.append(callback.locals["new_obs"])))
    stored = model.rollout_buffer.observations
    rows, stored = ([x["z"] for x in kept], stored["z"]) if name == "dict" else (kept, stored)
    assert np.array_equal(np.concatenate(rows[:-1]), stored.reshape(64, -1)[1:])
    assert type(model.env.buf_obs) is type(make().env.buf_obs)
