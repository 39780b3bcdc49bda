"""The update against dense float64 references."""

import copy
import math

import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from sb3_trust.networks import network
from sb3_trust.networks.families import Bernoulli, Categorical, Gaussian
from sb3_trust.scaling.coordinates import Coordinates
from sb3_trust.step import old_policy
from sb3_trust.step.quadratic import QuadraticModel
from tests.support import HEADS, OBSERVATIONS, Reference, collect, log, make, shake, state_kls, weights

CASES = [(None, head) for head in HEADS]
CASES += [("MaskableMlpPolicy", head) for head in ("discrete", "multi_discrete", "multi_binary")]
CASES += [("MlpLstmPolicy", head) for head in ("discrete", "box")]
EXACT = {"textbook": True, "cg_max_steps": 200, "n_critic_updates": 0}


def actor_names(model):
    return [name for name, _ in model.policy.named_parameters() if "value" not in name and "critic" not in name]


def flat(model, names):
    return th.cat([model.policy.get_parameter(name).detach().flatten() for name in names]).double().cpu()


def dense(model, names):
    """The objective's gradient and the KL's Hessian."""
    reference = Reference(model)
    theta, distributions = reference.as_function(names)
    with th.no_grad():
        old = distributions(theta)
    advantages = reference.rows(model.rollout_buffer.advantages).double()
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)

    def objective(x):
        new = distributions(x)
        ratio = (reference.log_probs(new) - reference.log_probs(old)).exp()
        return (ratio * advantages).mean() + model.ent_coef * sum(part.entropy().sum() for part in new) / len(ratio)

    hessian = th.autograd.functional.hessian(lambda x: state_kls(old, distributions(x)).mean(), theta, vectorize=True)
    return th.autograd.functional.jacobian(objective, theta), hessian


def close(actual, expected, tolerance):
    assert (actual.cpu() - expected).norm() <= tolerance * expected.norm()


def check_products(model):
    names = actor_names(model)
    gradient, hessian = dense(collect(model), names)
    with model._all_or_nothing() as update:
        region = update.begin(model._network, 0.01)
        region.set_objective(update.objective(model.ent_coef))
        update.report({})
        quadratic = QuadraticModel(region, Coordinates(), 1)
        close(quadratic.gradient(region.objective), gradient, 1e-4)
        for direction in th.randn(3, len(gradient)).double():
            close(quadratic.fisher_product(direction.to(model.device)), hessian @ direction, 1e-4)
            curvature = quadratic.curvature(direction.to(model.device))
            assert curvature == pytest.approx(float(direction @ hessian @ direction), rel=1e-4)


@pytest.mark.parametrize(("policy", "head"), CASES)
def test_products_match_a_dense_hessian(policy, head, fast_path):
    model = shake(make(TRPO, head, policy=policy, n_envs=2, n_steps=32, fast_path=fast_path, ent_coef=0.1, **EXACT))
    check_products(model)
    assert log(model, "fast_path") == (fast_path and policy != "MlpLstmPolicy")


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.ELU, nn.LeakyReLU])
@pytest.mark.parametrize("net_arch", [[], [4, 3]])
@pytest.mark.fast_path
def test_fast_products_for_each_architecture(activation, net_arch):
    model = shake(make(TRPO, "sde", policy_kwargs={"activation_fn": activation, "net_arch": net_arch}, **EXACT))
    check_products(model)
    assert log(model, "fast_path")


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_products_do_not_depend_on_the_chunk(policy, fast_path, monkeypatch):
    monkeypatch.setattr(network, "MAX_CHUNK", {"cpu": 10, "cuda": 10})
    check_products(shake(make(TRPO, "box", policy=policy, fast_path=fast_path, **EXACT)))


@pytest.mark.parametrize("head", ["box", "multi_discrete"])
@pytest.mark.parametrize("rule", ["normalized", "fixed", "adaptive", "trpo", "damped"])
def test_the_step_matches_a_dense_solve(rule, head, fast_path):
    extra = {"trpo": {"line_search_shrinking_factor": 0.5}, "damped": {"damped_step": True}}
    kwargs = extra.get(rule, {"step_rule": rule, "kl_coef": 7.0})
    model = collect(shake(make(TRPO if rule == "trpo" else NPG, head, fast_path=fast_path, **kwargs, **EXACT)))
    names = actor_names(model)
    (gradient, hessian), before = dense(model, names), flat(model, names)
    damped = hessian + 0.1 * th.eye(len(gradient))
    x = th.linalg.solve(damped, gradient)
    metric = damped if rule == "damped" else hessian
    expected = x / 7 if rule in ("fixed", "adaptive") else x * (2 * 0.01 / (x @ metric @ x)).sqrt()
    model.train()
    close(flat(model, names) - before, expected * 0.5 ** log(model, "backtracks"), 1e-3)
    assert log(model, "gain_ratio") == pytest.approx(1, abs=0.3)


def test_momentum_adds_the_earlier_directions_and_keeps_the_radius():
    model = shake(make(NPG, "box", momentum=0.5, **EXACT))
    names, velocity = actor_names(model), 0
    for _ in range(3):
        before, (gradient, hessian) = flat(model, names), dense(collect(model), names)
        model.train()
        natural = th.linalg.solve(hessian + 0.1 * th.eye(len(gradient)), gradient)
        velocity = 0.5 * velocity + natural / (gradient @ natural).sqrt()
        close(flat(model, names) - before, velocity * (2 * 0.01 / (velocity @ hessian @ velocity)).sqrt(), 1e-3)


@pytest.mark.parametrize("head", ["box", "multi_discrete", "multi_binary", "sde"])
@pytest.mark.parametrize("clip", [None, 0.02])
def test_ppo_epochs_match_autograd_on_the_published_loss(head, clip, fast_path):
    settings = {"n_epochs": 3, "batch_size": 64, "learning_rate": 0.2, "kl_coef": 0.7, "ent_coef": 0.05}
    settings |= {"clip_range": clip, "clip_range_vf": clip, "textbook": True, "fast_path": fast_path}
    model = collect(shake(make(AdaptiveKLPPO, head, policy_kwargs={"optimizer_class": th.optim.SGD}, **settings)))
    model.rollout_buffer.values += 0.01
    reference, buffer = Reference(model), model.rollout_buffer
    advantages, returns, old_values = (
        reference.rows(x).double() for x in (buffer.advantages, buffer.returns, buffer.values)
    )
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
    with th.no_grad():
        old = reference()
    optimizer = th.optim.SGD(reference.parameters(), lr=0.2)
    for _ in range(3):
        new, values = reference(), reference.policy.predict_values(reference.rows(buffer.observations)).flatten()
        ratio = (reference.log_probs(new) - reference.log_probs(old)).exp()
        gain = ratio * advantages
        if clip:
            gain = th.min(gain, ratio.clamp(1 - clip, 1 + clip) * advantages)
            values = old_values + (values - old_values).clamp(-clip, clip)
        entropy = sum(part.entropy().sum() for part in new) / len(ratio)
        loss = (
            0.7 * state_kls(old, new).mean() - gain.mean() - 0.05 * entropy + 0.5 * (values - returns).square().mean()
        )
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
    model.train()
    th.testing.assert_close(weights(model), reference.policy.float().state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("observation", OBSERVATIONS)
@pytest.mark.fast_path
def test_both_paths_take_the_same_update_at_the_defaults(cls, observation):
    fast, general = (collect(make(cls, "box", OBSERVATIONS[observation], fast_path=path)) for path in (True, False))
    general.rollout_buffer, general._collected = copy.deepcopy(fast.rollout_buffer), fast._collected
    for model in (fast, general):
        th.manual_seed(0)
        model.train()
    assert (log(fast, "fast_path"), log(general, "fast_path")) == (1, 0)
    th.testing.assert_close(weights(fast), weights(general), atol=2e-3, rtol=1e-2)


def test_the_log_describes_the_ratios_that_were_taken(cls):
    model = collect(shake(make(cls, "box")))
    reference = Reference(model)
    model.train()
    with th.no_grad():
        old, new = reference(), Reference(model)()
    ratio = (reference.log_probs(new) - reference.log_probs(old)).exp()
    advantages = reference.rows(model.rollout_buffer.advantages)
    expected = {
        "policy_objective": (ratio * (advantages - advantages.mean()) / advantages.std(correction=0)).mean(),
        "effective_sample_size": ratio.sum() ** 2 / ratio.square().sum() / len(ratio),
        "approx_kl": (ratio - 1 - ratio.log()).mean(),
        "entropy": new[0].entropy().sum(1).mean(),
        "max_state_kl": state_kls(old, new).max(),
    }
    for name, value in expected.items():
        assert log(model, name) == pytest.approx(float(value), rel=1e-3), name


def test_max_ratio_caps_the_pull_of_a_sample():
    """The first epoch takes action 0 from a third to about two thirds, a ratio of 2. The second is then capped."""

    def second_step(max_ratio):
        settings = {"normalize_advantage": False, "textbook": True, "kl_coef": 0, "max_grad_norm": math.inf}
        settings |= {"policy_kwargs": {"optimizer_class": th.optim.SGD}, "max_ratio": max_ratio}
        biases = []
        for epochs in (1, 2):
            model = collect(make(AdaptiveKLPPO, n_epochs=epochs, learning_rate=1.0, **settings))
            for name, parameter in model.policy.named_parameters():
                parameter.requires_grad_(name == "action_net.bias")
            chosen = model.rollout_buffer.actions[..., 0] == 0
            model.rollout_buffer.advantages[:] = chosen * math.log(4) / chosen.mean()
            model.train()
            biases.append(model.policy.action_net.bias.detach())
        return biases[1] - biases[0]

    th.testing.assert_close(second_step(1.5), 0.75 * second_step(math.inf), rtol=0.02, atol=0)


def test_old_outputs_that_are_too_many_to_keep_give_the_same_update(cls, fast_path, monkeypatch):
    kept = weights(make(cls, "box", fast_path=fast_path).learn(128))
    monkeypatch.setattr(old_policy, "KEPT_BYTES", 0)
    th.testing.assert_close(weights(make(cls, "box", fast_path=fast_path).learn(128)), kept, atol=1e-4, rtol=1e-3)


def test_many_options_agree_with_torch():
    family, (old, new) = Categorical([40, 40, 3]), th.randn(2, 5, 83).double()
    parts = [[th.distributions.Categorical(logits=x) for x in side.split([40, 40, 3], 1)] for side in (old, new)]
    th.testing.assert_close(family.kl(old, new), state_kls(*parts))
    th.testing.assert_close(family.probs(new), th.cat([part.probs for part in parts[1]], dim=1))


@given(st.sampled_from([Gaussian(False), Categorical([2, 2]), Categorical([1, 3]), Bernoulli()]), st.integers(0, 999))
def test_closed_form_gradients_match_autograd(family, seed):
    th.manual_seed(seed)
    old, new = 2 * th.randn(2, 5, 4).double()
    actions = {Gaussian: th.randn(5, 2), Categorical: th.zeros(5, 2), Bernoulli: th.randint(2, (5, 4))}[type(family)]
    actions = family.encode(actions)
    pairs = [(lambda x: family.log_prob(x, actions), family.score(new, actions))]
    pairs += [
        (lambda x: family.kl(old, x), family.kl_gradient(old, new)),
        (family.entropy, family.entropy_gradient(new)),
    ]
    for function, gradient in pairs:
        th.testing.assert_close(gradient, th.autograd.functional.jacobian(function, new).sum(0))


def test_kl_is_finite_where_probabilities_underflow():
    old, new = th.tensor([[0.0, -103.3]]).double(), th.tensor([[0.0, -1000.0]]).double()
    expected = th.tensor(-103.3).float().double().exp() * (1000 - 103.3)
    assert float(Categorical([2]).kl(old, new)) == pytest.approx(float(expected), rel=0.01, abs=0)
    assert float(Bernoulli().kl(old[:, 1:], new[:, 1:])) == pytest.approx(float(expected), rel=0.01, abs=0)
