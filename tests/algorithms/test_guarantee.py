"""The KL that is logged is the KL that was taken, and TRPO's is within the radius."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.utils.checkpoint import checkpoint

from sb3_trust import NPG, TRPO, AdaptiveKLPPO, adaptive_kl_ppo, npg
from sb3_trust.networks import network
from sb3_trust.step.quadratic import QuadraticModel
from tests.support import (
    ALGORITHMS,
    DEVICE,
    HEADS,
    OBSERVATIONS,
    Reference,
    Toy,
    collect,
    extractor,
    log,
    make,
    measured_update,
    same,
    shake,
    state_kls,
    weights,
)


class OnceSine(th.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class NumpySine(OnceSine):
    @staticmethod
    def backward(ctx, gradient):
        slope = np.cos(ctx.saved_tensors[0].numpy(force=True))
        return th.from_numpy(gradient.numpy(force=True) * slope).to(gradient.device)


class Apply(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(x) if self.inner is None else self.function(self.inner, x)


class Centre(nn.Module):
    """Replaces its buffer, where batch normalisation writes into it."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", th.zeros(width))

    def forward(self, x):
        if self.training:
            self.mean = x.detach().mean(0)
        return x - self.mean


def attention(inputs, width):
    block = nn.TransformerEncoderLayer(4, 1, 4, activation="gelu", batch_first=True)
    return [nn.Linear(inputs, 8), nn.Unflatten(1, (2, 4)), block, nn.Flatten(), nn.Linear(8, width)]


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=True) if x.requires_grad else layer(x)


LAYERS = {
    "linear": lambda i, w: [nn.Linear(i, w), nn.GELU()],
    "batch_norm": lambda i, w: [nn.Linear(i, w), nn.BatchNorm1d(w), nn.Dropout(0.5)],
    "replaced_buffer": lambda i, w: [Centre(i), nn.Linear(i, w)],
    "spectral_norm": lambda i, w: [nn.utils.parametrizations.spectral_norm(nn.Linear(i, w))],
    "attention": attention,
    "once_differentiable": lambda i, w: [nn.Linear(i, w), Apply(OnceSine.apply)],
    "numpy_backward": lambda i, w: [nn.Linear(i, w), Apply(NumpySine.apply)],
    "checkpoint": lambda i, w: [nn.Linear(i, w), Apply(checkpointed, nn.Linear(w, w))],
    "hardsigmoid": lambda i, w: [nn.Linear(i, w), nn.Hardsigmoid()],
}


def check(model, updates=2, moves=True):
    for _ in range(updates):
        kl = float(measured_update(model).mean())
        assert log(model, "kl_divergence_loss") == pytest.approx(kl, rel=2e-3, abs=1e-8)
        factor = 1 if isinstance(model, TRPO) else model.max_kl_factor
        assert kl <= factor * log(model, "target_kl") * (1 + 1e-5)
        assert kl > 0 or not moves


def with_layers(cls, name, share, **kwargs):
    policy_kwargs = {"features_extractor_class": extractor(LAYERS[name]), "share_features_extractor": share}
    return shake(make(cls, "box", policy_kwargs=policy_kwargs, **kwargs))


@pytest.mark.parametrize("policy", ["MlpLstmPolicy", "MultiInputLstmPolicy", "MaskableMlpLstmPolicy"])
def test_an_lstm_reads_multi_discrete_observations(policy):
    space = OBSERVATIONS["multi_discrete"]
    check(make(observation=spaces.Dict(own=space) if "MultiInput" in policy else space, policy=policy))


def test_a_masked_lstm_with_multi_discrete_observations_loads_alone(tmp_path):
    policy = make(observation=OBSERVATIONS["multi_discrete"], policy="MaskableMlpLstmPolicy").policy
    policy.save(tmp_path / "policy")
    assert same(type(policy).load(tmp_path / "policy", DEVICE).state_dict(), policy.state_dict())


@settings(max_examples=30)
@given(st.data())
def test_any_spaces_architecture_and_arguments(data):
    def draw(*options):
        return data.draw(st.sampled_from(options))

    cls, head, observation = draw(TRPO, *ALGORITHMS), draw(*HEADS), draw(*OBSERVATIONS)
    kinds = ["MlpPolicy", "MlpLstmPolicy"] + ["MaskableMlpPolicy"] * (not isinstance(HEADS[head][0], spaces.Box))
    policy = draw(*kinds).replace("Mlp", "MultiInput" if observation == "dict" else "Mlp")
    policy_kwargs = {"net_arch": draw([], [6], [4, 4]), "activation_fn": draw(nn.Tanh, nn.ReLU, nn.SiLU)}
    policy_kwargs |= {"ortho_init": draw(True, False), "share_features_extractor": draw(True, False)}
    if observation != "dict" and (layers := draw(None, None, *LAYERS)):
        policy_kwargs["features_extractor_class"] = extractor(LAYERS[layers])
    kwargs = {"target_kl": draw(None, 1e-4, 0.3), "ent_coef": draw(0, 0.1), "learning_rate": draw(1e-3, 0.05)}
    kwargs |= {name: draw(True, False) for name in ("fast_path", "standardize", "normalize_advantage")}
    if cls is AdaptiveKLPPO:
        kwargs |= {"n_epochs": 2, "clip_range": draw(None, 0.2)}
    else:
        kwargs |= {"cg_damping": draw(0, 0.1), "sub_sampling_factor": draw(1, 32), "n_critic_updates": 1}
    kwargs |= {"n_envs": draw(1, 3), "seed": data.draw(st.integers(0, 99)), "policy_kwargs": policy_kwargs}
    check(make(cls, head, OBSERVATIONS[observation], policy=policy, **kwargs), moves=False)


@pytest.mark.parametrize("layers", LAYERS)
def test_layers_that_ppo_can_train(cls, layers):
    model = with_layers(cls, layers, share=True)
    before = copy.deepcopy(dict(model.policy.features_extractor.named_parameters()))
    check(model)
    for name, parameter in model.policy.features_extractor.named_parameters():
        assert not th.equal(parameter, before[name]), name


@pytest.mark.parametrize("layers", ["attention", "once_differentiable", "numpy_backward", "checkpoint", "hardsigmoid"])
def test_the_radius_is_met_without_second_derivatives(layers):
    """NPG does not search, so its KL is near the target only if the Fisher products are right."""
    model = with_layers(NPG, layers, share=True, target_kl=1e-4, cg_damping=1e-3)
    assert float(measured_update(model).mean()) == pytest.approx(1e-4, rel=0.15)


@pytest.mark.parametrize(("layers", "name"), [("batch_norm", "2.running_mean"), ("replaced_buffer", "1.mean")])
def test_running_statistics_learn_within_the_radius(cls, layers, name):
    model = with_layers(cls, layers, share=False)
    check(model)
    assert model.policy.pi_features_extractor.layers.get_buffer(name).any()


class OddNames(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.value_proj = nn.Linear(5, 5)
        super()._build(lr_schedule)

    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(self.value_proj(latent_pi))


class ReadsTheCritic(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(latent_pi + 30 * self.value_net.weight.detach())


class Beta(DiagGaussianDistribution):
    def proba_distribution(self, mean_actions, log_std):
        self.distribution = th.distributions.Beta(1 + mean_actions.exp(), 1 + log_std.exp().expand_as(mean_actions))
        return self

    def log_prob(self, actions):
        return self.distribution.log_prob(actions.clamp(1e-4, 1 - 1e-4)).sum(1)


class BetaPolicy(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.action_dist = Beta(2)
        super()._build(lr_schedule)


def test_the_actor_is_whatever_the_distribution_depends_on(cls):
    model = shake(make(cls, policy=OddNames))
    before = model.policy.value_proj.weight.clone()
    check(model)
    assert not th.equal(model.policy.value_proj.weight, before)


def test_a_critic_that_moves_the_policy_is_confined(cls):
    check(shake(make(cls, policy=ReadsTheCritic, learning_rate=0.1)))


def test_a_distribution_that_cannot_be_seen_is_refused(cls):
    class Local(ActorCriticPolicy):
        def evaluate_actions(self, obs, actions):
            distribution = th.distributions.Categorical(logits=4 * self.get_distribution(obs).distribution.logits)
            return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    with pytest.raises(ValueError, match="get_distribution"):
        make(cls, policy=Local).learn(64)


class Unusual(nn.Module):
    """State of every kind that PPO tolerates."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("graph", th.eye(width).to_sparse())
        self.register_buffer("expanded", th.ones(1).expand(width))
        self.register_buffer("late", None)
        self.shift, self.phase = 0.0, nn.Parameter(th.ones(width, dtype=th.complex64))

    def forward(self, x):
        if self.training:
            self.late, self.shift = x.detach().mean(0), 5.0
        x = th.sparse.mm(self.graph, x.T).T * self.expanded + self.shift + (0 if self.late is None else self.late)
        return (x * self.phase).real


@pytest.mark.parametrize(
    "layers",
    [
        lambda i, w: [nn.Linear(i, w), Unusual(w)],
        lambda i, w: [nn.LazyLinear(w)],
        lambda i, w: [nn.Linear(i, w), Apply(nn.functional.dropout)],
    ],
    ids=["state", "lazy", "noisy"],
)
def test_unusual_layers_train_within_the_radius(layers):
    model = make(TRPO, policy_kwargs={"features_extractor_class": extractor(layers), "ortho_init": False}).learn(128)
    assert 0.2 < log(model, "kl_divergence_loss") / log(model, "target_kl") <= 1


def test_a_layer_that_drifts_in_eval_mode_is_refused():
    calls = itertools.count()
    layers = extractor(lambda i, w: [nn.Linear(i, w), Apply(lambda x: x + 0.1 * next(calls))])
    model = shake(make(TRPO, policy_kwargs={"features_extractor_class": layers, "net_arch": []}, target_kl=1e-7), 1.0)
    with pytest.raises(ValueError, match="changes from call to call"):
        model.learn(64)


def test_a_backbone_that_stays_in_eval_mode_keeps_its_statistics(cls):
    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    model = make(cls, policy_kwargs={"features_extractor_class": extractor(lambda i, w: [Frozen(i), nn.Linear(i, w)])})
    assert not model.learn(64).policy.features_extractor.layers[1].running_mean.any()


def test_a_custom_distribution(cls):
    check(shake(make(cls, "box", policy=BetaPolicy)))


def test_a_policy_written_for_ppo_is_measured_as_it_acts(cls):
    class Sharpened(ActorCriticPolicy):
        def evaluate_actions(self, obs, actions):
            distribution = self.action_dist.proba_distribution(5 * self.get_distribution(obs).distribution.logits)
            return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    model = collect(shake(make(cls, policy=Sharpened)))
    old = Reference(model)()
    model.train()
    sharp = [[th.distributions.Categorical(logits=5 * part.logits.detach())] for (part,) in (old, Reference(model)())]
    assert log(model, "kl_divergence_loss") == pytest.approx(float(state_kls(*sharp).mean()), rel=1e-3)


@pytest.mark.parametrize("frozen", ["log_std", "policy_net.0.bias", "policy_net", "action_net", "value_net", "."])
def test_frozen_parameters_stay_frozen(cls, frozen, fast_path):
    model = make(cls, "box", fast_path=fast_path)
    for name, parameter in model.policy.named_parameters():
        parameter.requires_grad_(frozen not in name)
    before = weights(model)
    check(model)
    for name, value in weights(model).items():
        assert th.equal(value, before[name]) == (frozen in name), name


def test_a_wholly_frozen_actor_leaves_the_critic_to_learn(cls, fast_path):
    model = make(cls, "box", fast_path=fast_path)
    for name, parameter in model.policy.named_parameters():
        parameter.requires_grad_("value" in name)
    before = weights(model)
    assert not measured_update(model).any()
    assert not same(weights(model), before)
    assert log(model, "no_step_reason") == "zero gradient"


@pytest.mark.parametrize("logit", [-20, -103.3, -1e4])
@pytest.mark.parametrize("others", [0, 1])
def test_nearly_deterministic_choices(cls, fast_path, logit, others):
    model = make(cls, fast_path=fast_path)
    model.policy.action_net.bias.data[: 1 + others] = logit
    check(model, moves=not others)


def test_a_nearly_deterministic_gaussian(cls, fast_path):
    model = make(cls, "box", fast_path=fast_path, policy_kwargs={"log_std_init": -9})
    check(model)


def test_an_episode_longer_than_a_chunk_is_replayed_whole(cls, monkeypatch):
    monkeypatch.setattr(network, "MAX_CHUNK", {"cpu": 7, "cuda": 7})
    check(shake(make(cls, policy="MlpLstmPolicy", env=Toy(horizon=50)), 1.0))


@pytest.mark.parametrize("critic", [{"shared_lstm": True}, {}, {"n_lstm_layers": 2}])
def test_recurrent_critics(cls, critic):
    check(make(cls, policy="MlpLstmPolicy", n_envs=2, policy_kwargs={"enable_critic_lstm": False} | critic))


def test_zero_advantages_take_no_step(cls, fast_path):
    model = make(cls, "box", fast_path=fast_path)
    for _ in range(2):  # Before the first update, and with momentum from one.
        collect(model).rollout_buffer.advantages[:] = 0
        before = weights(model)
        model.train()
        assert all(th.equal(value, before[name]) != ("value" in name) for name, value in weights(model).items())
        assert (log(model, "kl_divergence_loss"), log(model, "no_step_reason")) == (0, "zero gradient")
        collect(model).train()


@pytest.mark.parametrize("cls", [NPG, TRPO])
@pytest.mark.parametrize("curvature", [0, -1, math.nan])
def test_no_step_without_positive_curvature(cls, curvature, monkeypatch):
    monkeypatch.setattr(QuadraticModel, "curvature", lambda *_: curvature)
    model = make(cls)
    assert not measured_update(model).any()
    assert log(model, "no_step_reason") == "no positive curvature"


def test_a_radius_of_zero_takes_no_step(cls):
    model = make(cls, target_kl=lambda _: 0.0)
    assert not measured_update(model).any()
    assert (log(model, "no_step_reason"), log(model, "backtracks")) == ("zero radius", 0)


def test_a_failed_line_search_leaves_the_policy_alone():
    model = make(TRPO, "box", target_kl=1e4, line_search_max_iter=1)
    assert not measured_update(model).any()
    assert (log(model, "is_line_search_success"), log(model, "no_step_reason")) == (0, "every trial step rejected")


@pytest.mark.parametrize(
    ("cls", "kwargs", "bounds"),
    [
        (NPG, {"step_rule": "adaptive"}, npg.KL_COEF_BOUNDS),
        (AdaptiveKLPPO, {"n_epochs": 1}, adaptive_kl_ppo.KL_COEF_BOUNDS),
    ],
)
def test_the_coefficient_is_bounded_and_recovers(cls, kwargs, bounds):
    model = collect(shake(make(cls, kl_coef=bounds[1] / 3, target_kl=1e-20, **kwargs)))
    seen = []
    for target_kl in (1e-20, 1e-20, 1e-20, 100):
        model.target_kl = target_kl
        model.train()
        seen.append(model.kl_coef / bounds[1])
    assert seen == pytest.approx([2 / 3, 1, 1, 1 / 2])


def test_the_penalty_holds_the_policy_back_and_can_be_fixed():
    models = [make(AdaptiveKLPPO, kl_coef=beta, adapt_kl_coef=False, learning_rate=0.02) for beta in (0, 10)]
    free, held = (measured_update(model).mean() for model in models)
    assert held < free / 5
    assert [model.kl_coef for model in models] == [0, 10]


@pytest.mark.parametrize(("target_kl", "factor"), [(1e-9, 0.5), (10, 2)])
def test_the_adaptive_learning_rate(target_kl, factor):
    model = make(AdaptiveKLPPO, kl_coef=0, clip_range=0.2, adapt_learning_rate=True, target_kl=target_kl).learn(128)
    assert log(model, "learning_rate") == model.policy.optimizer.param_groups[0]["lr"] == factor * model.learning_rate
