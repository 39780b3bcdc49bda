"""Exported files against ``predict``."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from sb3_trust import TRPO, export
from tests.hybrid.support import SPACES, Strict, StrictMasked, choices, pairs
from tests.support import ACTIONS, OBSERVATIONS, VECTOR, Toy, extractor, make, same, shake, weights

onnxruntime = pytest.importorskip("onnxruntime")

IMAGE = spaces.Box(0, 255, (36, 36, 2), np.uint8)
MIXED = spaces.Dict({"action": spaces.Discrete(3), "my image": IMAGE, "linear": spaces.Box(1000, 1000.01, (2,))})
SDE = {"use_sde": True, "policy_kwargs": {"squash_output": True}}
LAYERS = {"features_extractor_class": extractor(lambda n, width: [nn.Linear(n, width), nn.BatchNorm1d(width)])}
CASES = {
    "box": ("MlpPolicy", OBSERVATIONS["matrix"], ACTIONS["box"], {"normalize": {"clip_obs": 1.0}}),
    "sde": ("MlpPolicy", OBSERVATIONS["discrete"], spaces.Box(-1, 3, (2, 2)), SDE),
    "bits": ("MlpPolicy", OBSERVATIONS["multi_discrete"], ACTIONS["multi_binary"], {}),
    "image": ("CnnPolicy", IMAGE, SPACES["start"], {}),
    "dict": ("MultiInputPolicy", MIXED, ACTIONS["discrete"], {"normalize": {"norm_obs_keys": ["linear"]}}),
    "masked": ("MaskableMlpPolicy", VECTOR, ACTIONS["multi_discrete"], {"policy_kwargs": LAYERS, "fast_path": False}),
    "lstm": ("MlpLstmPolicy", VECTOR, SPACES["dict"], {"policy_kwargs": {"n_lstm_layers": 2}}),
    "everything": ("MaskableMultiInputLstmPolicy", OBSERVATIONS["dict"], SPACES["nested"], {}),
}


def trained(policy, observation, action, kwargs):
    kwargs = dict(kwargs)
    toy = StrictMasked if "Maskable" in policy else Strict if action in SPACES.values() else Toy
    env = make_vec_env(lambda: toy(observation, action), 2)
    env = VecNormalize(env, **kwargs.pop("normalize")) if "normalize" in kwargs else env
    model = make(policy=policy, env=env, n_steps=32, **kwargs).learn(1)
    model.policy.action_net.weight.data.normal_(0, 2)
    return model


def runner(path):
    """A function from the inputs, as .pt2 takes them, to a flat list of arrays."""
    if path.suffix == ".pt2":
        module, tree = th.export.load(path).module(), th.utils._pytree
        return lambda *inputs: [x.numpy() for x in tree.tree_leaves(module(*tree.tree_map(th.as_tensor, inputs)))]
    session = onnxruntime.InferenceSession(path)

    def run(observation, *rest):
        feed = observation if isinstance(observation, dict) else {"observation": observation}
        names = [x.name for x in session.get_inputs() if x.name not in feed]
        return session.run(None, feed | dict(zip(names, rest, strict=True)))

    return run


def check(model, path, observation_space, normalizer=None):
    run, rng, space = runner(path), np.random.default_rng(0), model.action_space
    for count in (1, 17):
        batched, state = gym.vector.utils.batch_space(observation_space, count), None
        batched.seed(0)
        for _ in range(2):
            raw, masks = batched.sample(), {}
            if "Maskable" in type(model.policy).__name__:
                options = [rng.permuted([range(n)] * count, axis=1) for n, _ in choices(space, space.sample())]
                masks = {"action_masks": np.hstack(options) > 0}
            lstm = getattr(model.policy, "lstm_actor", None)
            states = state or ([np.zeros((lstm.num_layers, count, lstm.hidden_size), np.float32)] * 2 if lstm else [])
            found = run(raw, *masks.values(), *states)
            seen = normalizer.normalize_obs(raw) if normalizer else raw
            actions, state = model.predict(seen, state, deterministic=True, **masks)
            expected = [
                np.stack([x for _, x in part]) for part in zip(*(pairs(space, a) for a in actions), strict=True)
            ]
            for ours, theirs in zip(found, [*expected, *(state or ())], strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("name", "suffix"), [*((name, ".onnx") for name in CASES), ("dict", ".pt2"), ("everything", ".pt2")]
)
def test_the_file_computes_what_predict_does(name, suffix, tmp_path):
    model, path = trained(*CASES[name]), tmp_path / f"actor{suffix}"
    before = weights(model), th.get_rng_state()
    export(model, path)
    assert same((weights(model), th.get_rng_state()), before)
    assert list(tmp_path.iterdir()) == [path]
    check(model, path, CASES[name][1], model.get_vec_normalize_env())
    if suffix == ".onnx" and name in ("dict", "everything"):
        session = onnxruntime.InferenceSession(path)
        names = " ".join(x.name for x in (*session.get_inputs(), *session.get_outputs()))
        assert (
            names
            == {
                "dict": "action linear my image action_",
                "everything": "a z action_masks lstm_hidden lstm_cell action.0 action.1.bits action.1.grid action.2 "
                "next_lstm_hidden next_lstm_cell",
            }[name]
        )


def test_a_loaded_model_keeps_its_images_layout_and_asks_for_its_statistics(tmp_path):
    model = trained(*CASES["dict"])
    model.save(tmp_path / "model")
    model.get_vec_normalize_env().save(tmp_path / "statistics.pkl")
    loaded, path = TRPO.load(tmp_path / "model"), tmp_path / "actor.pt2"
    with pytest.warns(UserWarning, match="trained with VecNormalize"):
        export(loaded, path)
    export(loaded, path, vec_normalize=tmp_path / "statistics.pkl")
    check(model, path, MIXED, model.get_vec_normalize_env())


def test_what_cannot_be_exported_is_named(tmp_path):
    class Predicting(ActorCriticPolicy):
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)

    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    branching = {"features_extractor_class": extractor(lambda *_: [Branching()], 3)}
    for model, name, message in [
        (make(), "actor.zip", "must end in .onnx or .pt2"),
        (make(policy=Predicting), "actor.pt2", "overrides predict"),
        (shake(make(policy_kwargs=branching)), "actor.pt2", "must not branch"),
        (make(env=VecFrameStack(VecNormalize(make_vec_env(Toy)), 2)), "actor.pt2", "VecFrameStack"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(model, tmp_path / name)
    assert not list(tmp_path.iterdir())
