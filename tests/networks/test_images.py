"""What makes a CNN quick: the layout, the lean Jv, and the passes that are not repeated."""

import collections

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from sb3_trust.networks import acted
from sb3_trust.networks.autograd import AutogradNetwork
from sb3_trust.networks.parameters import vector
from sb3_trust.scaling.coordinates import Coordinates
from sb3_trust.step.kronecker import Kronecker
from tests.step.test_maths import EXACT, check_products, close
from tests.support import Each, Reference, collect, log, make, measured_update, shake, state_kls, weights

BOARD = spaces.Box(0, 1, (2, 6, 6))
SEEN = collections.Counter()


class Cnn(BaseFeaturesExtractor):
    def __init__(self, space, flatten="reshape", frozen=(), **second):
        super().__init__(space, 8)
        self.first, self.second = nn.Conv2d(2, 2, 2, stride=2), nn.Conv2d(2, 2, **{"kernel_size": 2} | second)
        self.flatten = flatten
        for name in frozen:
            self.get_parameter(name).requires_grad_(False)

    def forward(self, images):
        SEEN[id(self)] += len(images)
        hidden = self.second(self.first(images).tanh()).tanh()
        return getattr(hidden, self.flatten)(len(images), -1)[:, :8]


def cnn(cls=TRPO, head="discrete", extractor=(), **kwargs):
    policy_kwargs = {"features_extractor_class": Cnn, "features_extractor_kwargs": dict(extractor)}
    return make(cls, head, BOARD, policy="CnnPolicy", policy_kwargs=policy_kwargs, **kwargs)


@pytest.mark.parametrize(
    "extractor",
    [
        {},
        {"flatten": "view"},
        {"bias": False, "groups": 2, "padding": 1, "dilation": 2},
        {"kernel_size": 3, "padding": "same"},
        {"padding": 1, "padding_mode": "circular"},
    ],
    ids=str,
)
def test_products_match_a_dense_hessian(extractor):
    model = shake(cnn(extractor=extractor, **EXACT))
    check_products(model)
    assert model._findings["twice differentiable"]
    assert model._findings["channels last"] == ("flatten" not in extractor) or model.device.type != "cpu"


@pytest.mark.parametrize("frozen", [["first.weight"], ["first.weight", "first.bias", "second.bias"], ["second.weight"]])
def test_frozen_parts_leave_the_products_exact(frozen):
    model = shake(cnn(NPG, extractor={"frozen": frozen}, target_kl=1e-4, **EXACT))
    assert float(measured_update(model).mean()) == pytest.approx(1e-4, rel=0.05)
    assert model._findings["twice differentiable"]


@pytest.mark.parametrize(("cls", "passes"), [(NPG, 4.25), (AdaptiveKLPPO, 4)])
def test_the_passes_for_each_sample(cls, passes):
    """Each acts and is measured. NPG adds the gradient, a trial and twice an eighth; AdaptiveKLPPO two epochs."""
    model = cnn(cls, n_steps=1024, standardize=False).learn(1024)
    if model.device.type != "cpu":
        pytest.skip("On the general path, the policy is run again for the snapshot.")
    SEEN.clear()
    collect(model).train()
    assert SEEN.total() / 1024 == pytest.approx(passes, abs=0.1)


def redraw(callback):
    callback.model.rollout_buffer.observations[3] = 5.0


def nudge(callback):
    callback.model.policy.features_extractor.first.bias.data += 0.1


def retrain(callback):
    if callback.model.num_timesteps == 60:
        shake(callback.model)


@pytest.mark.parametrize("callback", [None, Each(rollout_end=redraw), Each(rollout_end=nudge), Each(step=retrain)])
@pytest.mark.parametrize("head", ["discrete", "sde"])
def test_the_logged_kl_is_true_whatever_happened_since_acting(cls, head, callback):
    model = shake(cnn(cls, head, sub_sampling_factor=4) if cls is not AdaptiveKLPPO else cnn(cls, head))
    before = Reference(collect(model, callback))
    model.train()
    after = Reference(model)
    with th.no_grad():
        assert log(model, "kl_divergence_loss") == pytest.approx(float(state_kls(before(), after()).mean()), rel=1e-3)


def test_the_buffer_holds_the_policys_own_log_probabilities():
    model = collect(shake(cnn(head="box", n_envs=2, n_steps=32)))
    samples = next(model.rollout_buffer.get())
    values, log_probs, _ = model.policy.evaluate_actions(samples.observations, samples.actions)
    th.testing.assert_close((values.flatten(), log_probs), (samples.old_values, samples.old_log_prob))


def test_a_trial_step_finds_the_radius():
    model = shake(cnn(NPG, sub_sampling_factor=8, n_steps=256, target_kl=0.01)).learn(256)
    kls = [float(measured_update(model).mean()) for _ in range(5)]
    assert np.median(kls) == pytest.approx(0.0093, rel=0.05)


def test_shared_losses_take_one_pass_and_the_same_step(monkeypatch):
    settings = {"head": "box", "ent_coef": 0.1, "clip_range_vf": 0.1, "textbook": True, "n_epochs": 3}
    joint = weights(cnn(AdaptiveKLPPO, **settings).learn(64))
    monkeypatch.setattr(AutogradNetwork, "jointly", lambda _, losses: losses)
    th.testing.assert_close(joint, weights(cnn(AdaptiveKLPPO, **settings).learn(64)), atol=1e-5, rtol=1e-3)


def test_the_critic_learns_the_same_from_kept_features(monkeypatch):
    kept = weights(cnn(textbook=True, n_critic_updates=2).learn(128))
    monkeypatch.setattr(acted, "KEPT_BYTES", 0)
    th.testing.assert_close(kept, weights(cnn(textbook=True, n_critic_updates=2).learn(128)), atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("count", [4, 64])
@pytest.mark.parametrize("second", [{}, {"kernel_size": (2, 3), "padding": "same"}, {"padding": (1, 2), "dilation": 2}])
def test_a_layerwise_solve_matches_the_dense_kronecker_product(second, count):
    """With four samples, most layers have more inputs than rows."""
    model = collect(shake(cnn(extractor=second, n_steps=64, textbook=True)))
    policy, buffer = model.policy, model.rollout_buffer
    layers = [x for name, x in policy.named_modules() if isinstance(x, nn.Linear | nn.Conv2d) and "value" not in name]
    inputs, outputs = {}, {}
    hooks = [
        x.register_forward_hook(lambda x, a, y: inputs.update({x: a[0]}) or outputs.update({x: y})) for x in layers
    ]
    observations, actions = (policy.obs_to_tensor(buffer.observations[:count, 0])[0], buffer.actions[:count, 0, 0])
    log_prob = policy.get_distribution(observations).log_prob(th.as_tensor(actions, device=model.device)).sum()
    gradients = dict(zip(layers, th.autograd.grad(log_prob, [outputs[x] for x in layers]), strict=True))
    for hook in hooks:
        hook.remove()

    with model._all_or_nothing() as update:
        region = update.begin(model._network, 0.01)
        given = vector(region.network.actor_parameters, model.device)
        given.flat.normal_()
        solved = vector(region.network.actor_parameters, model.device)
        solved.flat.copy_(given.flat)
        Kronecker(region, region.rollout.cut(np.arange(count), 3), Coordinates(), 0.1).apply(*solved)

    for layer in layers:
        a, g = inputs[layer].detach().double(), gradients[layer].double()
        if isinstance(layer, nn.Conv2d):  # A convolution with one-hot kernels copies out the patches.
            copying = th.eye(layer.weight[0].numel()).to(a).view(-1, *layer.weight.shape[1:])
            a = nn.functional.conv2d(a, copying, None, layer.stride, layer.padding, layer.dilation)
            a, g = (x.movedim(1, -1).flatten(0, 2) for x in (a, g))
        a = nn.functional.pad(a, (0, 1), value=1)
        of_inputs, of_outputs = (a.T @ a / len(a)).cpu(), (g.T @ g / count).cpu()
        balance = (of_inputs.diag().mean() / of_outputs.diag().mean()).sqrt()
        block = th.kron(
            of_outputs + 0.1**0.5 / balance * th.eye(len(of_outputs)),
            of_inputs + 0.1**0.5 * balance * th.eye(len(of_inputs)),
        )
        b, x = (th.cat([v.parts[layer.weight].flatten(1), v.parts[layer.bias][:, None]], 1) for v in (given, solved))
        close(x.flatten().double().cpu(), th.linalg.solve(block, b.flatten().double().cpu()), 2e-3)


def test_a_layerwise_step_does_not_depend_on_the_units_of_images():
    def probabilities(scale):
        space = spaces.Box(0, scale, BOARD.shape)
        model = make(NPG, "box", space, policy="CnnPolicy", policy_kwargs={"features_extractor_class": Cnn})
        collect(model)
        model.rollout_buffer.advantages[:] = np.random.default_rng(0).normal(size=(64, 1))
        model.train()
        return model.predict(np.linspace(0, scale, 72, dtype=np.float32).reshape(BOARD.shape), deterministic=True)[0]

    assert probabilities(1e3) == pytest.approx(probabilities(1e5), abs=5e-3)


@pytest.mark.parametrize(
    ("kwargs", "layerwise"),
    [({}, True), ({"cg_max_steps": 3}, False), ({"textbook": True}, False), ({"extractor": {"groups": 2}}, False)],
)
def test_images_are_solved_layerwise_where_that_is_possible(kwargs, layerwise):
    assert (log(cnn(**kwargs).learn(64), "cg_steps") == 0) == layerwise


def test_cg_max_steps_is_obeyed_when_it_comes_later(tmp_path):
    model = cnn()
    model.save(tmp_path / "model")
    steps = [
        log(TRPO.load(tmp_path / "model", model.env, **x).learn(64), "cg_steps") for x in ({}, {"cg_max_steps": 2})
    ]
    assert steps == [0, 2]


def test_the_layerwise_solve_can_be_asked_for_with_an_mlp():
    assert [log(make(layerwise=x).learn(64), "cg_steps") > 0 for x in (None, True)] == [True, False]


def test_conjugate_gradient_has_one_damping_however_it_was_chosen(tmp_path):
    cnn().save(tmp_path / "model")
    assert TRPO.load(tmp_path / "model", layerwise=False).cg_damping == cnn(layerwise=False).cg_damping


def test_a_shared_cnn_takes_the_actors_from_weights_that_have_two():
    kwargs = {"observation": spaces.Box(0, 255, (1, 36, 36), np.uint8), "policy": "CnnPolicy"}
    two, one = make(policy_kwargs={"share_features_extractor": False}, **kwargs), make(seed=1, **kwargs)
    one.policy.load_state_dict(two.policy.state_dict())
    assert one.policy.share_features_extractor
    th.testing.assert_close(*(x.policy.pi_features_extractor.state_dict() for x in (one, two)))


@pytest.mark.parametrize(
    ("trained", "share"), [(("features_extractor", "action_net"), 0.01), (("features_extractor",), 1)]
)
def test_a_cloned_cnn_waits_for_its_critic_and_a_pretrained_one_does_not(trained, share):
    space = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    model = make(observation=space, policy="CnnPolicy", target_kl=0.02, policy_kwargs={"net_arch": []})
    for name in trained:
        for parameter in getattr(model.policy, name).parameters():
            parameter.data += 0.001
    assert log(model.learn(1), "target_kl") == pytest.approx(0.02 * share)
