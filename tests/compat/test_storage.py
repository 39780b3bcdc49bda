"""Our zips, and other algorithms'."""

import base64
import json
import os
import pathlib
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, PPO

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from sb3_trust.compat import zips
from tests.support import Toy, collect, extractor, log, make, measured_update, same, shake, weights

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
OWN_CRITIC = {"features_extractor_class": extractor(lambda inputs, width: [th.nn.Linear(inputs, width)])}


@pytest.mark.parametrize("policy", ["MlpPolicy", "MaskableMlpPolicy", "MlpLstmPolicy"])
def test_a_loaded_model_goes_on_exactly(cls, policy, tmp_path):
    kwargs = {"step_rule": "adaptive"} if cls is NPG else {"adapt_learning_rate": True} if cls is AdaptiveKLPPO else {}
    model = make(cls, policy=policy, learning_rate=np.float32(1e-3), **kwargs).learn(192)
    model.save(tmp_path / "model")
    loaded = cls.load(tmp_path / "model", make(cls, policy=policy).env)
    assert getattr(loaded, "kl_coef", None) == getattr(model, "kl_coef", None)
    for each in (model, loaded):
        each.set_random_seed(5)
        each.learn(128)
    assert same(weights(loaded), weights(model))


def test_format_1_zips_load_whole_and_go_on(cls, tmp_path):
    """The zips, and the figures beside them, were written by the release that had format 1."""
    expected = json.loads((FIXTURES / "format_1.json").read_text())[cls.__name__]
    cls.load(FIXTURES / f"format_1_{cls.__name__}.zip").save(tmp_path / "again")
    for path in (FIXTURES / f"format_1_{cls.__name__}.zip", tmp_path / "again"):
        model, observation = cls.load(path, gym.make("Pendulum-v1"), device="cpu"), np.float32([0.6, 0.8, -2])
        assert model.predict(observation, deterministic=True)[0] == pytest.approx(expected["action"], rel=1e-4)
        assert model.policy.predict_values(th.tensor(observation[None])).item() == pytest.approx(expected["value"])
        assert {name: getattr(model, name) for name in expected["attributes"]} == expected["attributes"]
        assert model.policy.optimizer.state[model.policy.value_net.bias]["step"] == expected["adam_steps"]
        if expected["velocity_norm"]:
            assert np.linalg.norm(model._velocity) == pytest.approx(expected["velocity_norm"])
        assert model._statistics["inputs"][0]["window"].tolist() == [expected["features"]]
        assert model._statistics["returns"]["window"].tolist() == [expected["returns"]]
        assert 0 < measured_update(model).mean() <= 3 * expected["next_radius"]
        assert (log(model, "target_kl"), model.num_timesteps) == (expected["next_radius"], 256)
        assert len(model._statistics["inputs"][0]["window"]) == 2


def with_old_code(source, target, *names):
    """A copy of the zip as Python 3.11 would have saved it, with ``lambda p: 0.001 * p`` under these names."""
    entry = {":type:": "<class 'function'>", ":serialized:": (FIXTURES / "schedule_of_python_3_11.txt").read_text()}
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        files = {name: old.read(name) for name in old.namelist()} | {"system_info.txt": "- Python: 3.11.7"}
        files["data"] = json.dumps(json.loads(files["data"]) | dict.fromkeys(names, entry))
        for name, content in files.items():
            new.writestr(name, content)
    return target


@pytest.mark.parametrize("name", ["learning_rate", "target_kl", "policy_kwargs"])
def test_another_pythons_code_is_named_and_can_be_given_again(name, tmp_path):
    source = FIXTURES / "format_1_TRPO.zip"
    path, whole = with_old_code(source, tmp_path / "old.zip", name, "lr_schedule"), TRPO.load(source)
    with pytest.raises(ValueError, match=rf"Python 3\.11 .* custom_objects={{'{name}': \.\.\.}}"):
        TRPO.load(path)
    given = {name: whole.policy_kwargs if name == "policy_kwargs" else lambda progress: 0.001 * progress}
    for kwargs in (given, {"custom_objects": given}):
        model = TRPO.load(path, gym.make("Pendulum-v1"), **kwargs)
        assert same(weights(model), weights(whole)) and getattr(model, name) == given[name]
        assert not same(weights(model.learn(128)), weights(whole))


def test_a_warm_start_needs_none_of_another_pythons_schedules(cls, tmp_path):
    (ppo := make(PPO)).save(tmp_path / "ppo.zip")
    path = with_old_code(tmp_path / "ppo.zip", tmp_path / "old.zip", "learning_rate", "lr_schedule", "clip_range")
    model = cls.load(path, ppo.env)
    assert same(weights(model), weights(ppo)) and log(model.learn(1), "kl_divergence_loss") > 0


def test_a_zip_names_no_module_of_ours(cls, tmp_path):
    make(cls, "box").learn(128).save(tmp_path / "model")
    data = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    pickles = [base64.b64decode(x[":serialized:"]) for x in data.values() if isinstance(x, dict) and ":type:" in x]
    assert len(pickles) > 5 and not any(b"sb3_trust" in each for each in pickles)


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    model = make()
    model.save(tmp_path / "model")
    assert json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))["sb3_trust_format"] == 2
    monkeypatch.setattr(zips, "FORMAT", 3)
    model.save(tmp_path / "model")
    monkeypatch.undo()
    with pytest.raises(ValueError, match="format version 3"):
        TRPO.load(tmp_path / "model")


def test_saving_over_a_file_keeps_its_permissions_and_owner(tmp_path):
    path, model = tmp_path / "model.zip", make()
    model.save(path)
    path.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(path, 1234, 4321)
    before = path.stat()
    model.save(path)
    after = path.stat()
    assert after.st_ino != before.st_ino
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


def test_a_failed_save_leaves_the_earlier_zip(tmp_path):
    model = make()
    model.save(tmp_path / "model")
    model.unpicklable = (x for x in ())
    with pytest.raises(TypeError):
        model.save(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model.zip"]
    assert same(weights(TRPO.load(tmp_path / "model")), weights(model))


@pytest.mark.parametrize(("head", "count"), [("box", 2), ("discrete", 1), ("multi_discrete", 1), ("multi_binary", 3)])
def test_contribs_zip_goes_on_with_the_step_that_it_had(head, count, tmp_path):
    theirs = shake(make(sb3_contrib.TRPO, head, batch_size=64, target_kl=1e-4, cg_max_steps=50)).learn(64)
    theirs.save(tmp_path / "model")
    ours = TRPO.load(tmp_path / "model", theirs.env)
    assert (ours.target_kl, ours.cg_damping) == pytest.approx((1e-4 * count, 0.1 * count))
    before = theirs.policy.action_net.weight.clone()
    collect(ours).rollout_buffer = collect(theirs).rollout_buffer
    for model in (ours, theirs):
        model.train()
    th.testing.assert_close(
        *(model.policy.action_net.weight - before for model in (ours, theirs)), atol=2e-5, rtol=0.01
    )
    assert TRPO.load(tmp_path / "model", target_kl=0.5).target_kl == 0.5
    ours.save(tmp_path / "again")
    assert TRPO.load(tmp_path / "again").target_kl == ours.target_kl


@pytest.mark.parametrize("peer", [PPO, A2C])
@pytest.mark.parametrize("policy_kwargs", [{}, OWN_CRITIC], ids=["mlp", "extractor"])
def test_ppo_and_a2c_zips_are_a_warm_start(cls, peer, policy_kwargs, tmp_path):
    theirs = make(peer, "box", policy_kwargs=policy_kwargs, gamma=0.9).learn(64)
    theirs.save(tmp_path / "model")
    ours, fresh = cls.load(tmp_path / "model", theirs.env), make(cls, "box", n_steps=None)
    assert same(weights(ours), weights(theirs))
    for name in ("n_steps", "batch_size", "learning_rate", "gae_lambda", "target_kl", "normalize_advantage", "vf_coef"):
        assert getattr(ours, name) == getattr(fresh, name), name
    assert (ours.gamma, type(ours.policy.optimizer), getattr(ours, "clip_range", None)) == (0.9, th.optim.Adam, None)
    assert 0 < measured_update(ours).mean() <= 3 * log(ours, "target_kl")

    fresh = make(cls, "box", policy_kwargs=policy_kwargs)
    fresh.set_parameters(tmp_path / "model")
    assert same(weights(fresh), weights(theirs))
    assert log(fresh.learn(64), "kl_divergence_loss") > 0


@pytest.mark.parametrize(("peer", "policy"), [("MaskablePPO", "MaskableMlpPolicy"), ("RecurrentPPO", "MlpLstmPolicy")])
def test_masked_and_recurrent_zips_are_a_warm_start(peer, policy, tmp_path):
    ours = make(policy=policy)
    theirs = getattr(sb3_contrib, peer)(ours.policy_class, ours.env, n_steps=64, batch_size=64).learn(64)
    theirs.save(tmp_path / "model")
    ours = TRPO.load(tmp_path / "model", theirs.env, n_steps=64)
    assert same(weights(ours), weights(theirs))
    assert 0 < measured_update(ours).mean() <= log(ours, "target_kl")


@pytest.mark.parametrize("peer", [PPO, sb3_contrib.TRPO, NPG, AdaptiveKLPPO])
def test_other_classes_open_our_zips(cls, peer, tmp_path):
    ours = make(cls, policy_kwargs=OWN_CRITIC).learn(64)
    ours.save(tmp_path / "model")
    theirs = peer.load(tmp_path / "model", Toy())
    assert same(weights(theirs), weights(ours))


def test_a_policy_saved_alone_keeps_both_extractors(tmp_path):
    model = TRPO("CnnPolicy", Toy(spaces.Box(0, 255, (1, 36, 36), np.uint8)))
    model.policy.save(tmp_path / "policy")
    assert same(model.policy_class.load(tmp_path / "policy").state_dict(), weights(model))


def test_a_shared_extractor_takes_the_actors_weights():
    apart, shared = make(policy_kwargs=OWN_CRITIC), make(policy_kwargs=OWN_CRITIC | {"share_features_extractor": True})
    with pytest.warns(UserWarning, match="takes the actor's"):
        shared.set_parameters(apart.get_parameters())
    assert same(shared.policy.features_extractor.state_dict(), apart.policy.pi_features_extractor.state_dict())


def test_a_zip_whose_schedule_overshot_loads(tmp_path):
    make(sb3_contrib.TRPO, learning_rate=lambda progress: 1e-3 * progress, batch_size=64).learn(100).save(
        tmp_path / "m"
    )
    assert TRPO.load(tmp_path / "m").lr_schedule(1) == 1e-3


def test_defaults_are_chosen_again_for_other_environments(tmp_path):
    make(n_steps=None, momentum=0.7).save(tmp_path / "model")
    loaded = TRPO.load(tmp_path / "model", make(n_envs=8).env)
    assert (loaded.n_steps, TRPO.load(tmp_path / "model", loaded.env, n_steps=1024).n_steps) == (128, 1024)
    loaded = TRPO.load(tmp_path / "model", textbook=True)
    assert (loaded.standardize, loaded.momentum) == (False, 0.7)


def test_defaults_are_chosen_again_for_the_arguments_given_to_load(tmp_path):
    make(AdaptiveKLPPO, n_steps=None).save(tmp_path / "model")
    assert AdaptiveKLPPO.load(tmp_path / "model", n_steps=128).batch_size == 32
    assert AdaptiveKLPPO.load(tmp_path / "model", clip_range=0.2).max_ratio == np.inf


def test_a_trained_model_can_be_pickled(cls):
    model = cls("MlpPolicy", Toy(), n_steps=64).learn(64)
    assert same(weights(pickle.loads(pickle.dumps(model)).learn(0)), weights(model))


def test_load_compares_policy_kwargs_with_what_the_user_passed(tmp_path):
    given = {"net_arch": [3], **OWN_CRITIC}
    model = TRPO("MlpPolicy", Toy(), policy_kwargs=given)
    assert "share_features_extractor" not in given
    model.save(tmp_path / "model")
    assert same(weights(TRPO.load(tmp_path / "model", policy_kwargs=given)), weights(model))
    assert same(weights(TRPO.load(tmp_path / "model", custom_objects={"policy_kwargs": given})), weights(model))
    with pytest.raises(ValueError, match="policy kwargs"):
        TRPO.load(tmp_path / "model", policy_kwargs=given | {"net_arch": [4]})


def test_the_optimizer_is_the_users_and_covers_the_policy(cls):
    model = make(cls, policy_kwargs={"optimizer_class": th.optim.RMSprop}).learn(64)
    assert type(model.policy.optimizer) is th.optim.RMSprop
    assert len(model.policy.optimizer.param_groups[0]["params"]) == len(list(model.policy.parameters()))
    assert "square_avg" in model.policy.optimizer.state[model.policy.value_net.weight]


def test_a_gamma_given_to_load_stays_even_if_it_is_the_one_that_was_chosen(tmp_path):
    make().save(tmp_path / "model")
    kept, free = (TRPO.load(tmp_path / "model", Toy(horizon=500), **x).learn(320) for x in ({"gamma": 0.99}, {}))
    assert kept.gamma == 0.99 < free.gamma
