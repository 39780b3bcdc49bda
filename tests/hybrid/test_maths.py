"""Hybrid policies, and masks with memory, against a dense float64 reference."""

import numpy as np
import pytest
import torch as th

from sb3_trust import TRPO
from sb3_trust.scaling.coordinates import Coordinates
from sb3_trust.step.quadratic import QuadraticModel
from tests.hybrid.support import PLAIN, SPACES, Dense, build
from tests.step.test_maths import EXACT, close
from tests.support import Each, collect, log, shake, state_kls

MLPS = [("MlpPolicy", name) for name in SPACES] + [("MaskableMlpPolicy", name) for name in SPACES if name != "boxes"]
LSTMS = [("MlpLstmPolicy", "dict"), *(("MaskableMlpLstmPolicy", name) for name in [*PLAIN, "nested", "start"])]
CASES = [(*case, fast) for case in MLPS for fast in (True, False)] + [(*case, False) for case in LSTMS]


@pytest.mark.parametrize(("policy", "space", "fast_path"), CASES)
def test_the_logged_kl_is_the_kl_taken(cls, policy, space, fast_path):
    model = collect(shake(build(cls, space, policy, fast_path=fast_path, target_kl=0.02)))
    dense = Dense(model)
    old = dense(dense.weights())
    np.testing.assert_allclose(model.rollout_buffer.log_probs.ravel(), dense.log_probs(old), atol=1e-4)
    model.train()
    taken = float(state_kls(old, dense(dense.weights())).mean())
    assert log(model, "kl_divergence_loss") == pytest.approx(taken, rel=1e-3)
    assert 0 < taken <= 0.02 * (1.001 if cls is TRPO else 3)
    assert log(model, "fast_path") == fast_path


@pytest.mark.parametrize(("policy", "space", "fast_path"), [case for case in CASES if case[1] in ("nested", "bits")])
def test_the_gradient_and_the_fisher_products(policy, space, fast_path):
    model = collect(shake(build(TRPO, space, policy, fast_path=fast_path, ent_coef=0.1, **EXACT)))
    dense = Dense(model)
    theta, advantages = dense.weights(), dense.rows("advantages")
    old, advantages = dense(theta), (advantages - advantages.mean()) / advantages.std(correction=0)

    def objective(x):
        new = dense(x)
        gains = (dense.log_probs(new) - dense.log_probs(old)).exp() * advantages
        return gains.mean() + 0.1 * sum(part.entropy().sum() for part in new) / len(gains)

    direction = th.randn(len(theta)).double()
    gradient = th.autograd.functional.jacobian(objective, theta)
    product = th.autograd.functional.vhp(lambda x: state_kls(old, dense(x)).mean(), theta, direction)[1]
    with model._all_or_nothing() as update:
        region = update.begin(model._network, 0.01)
        region.set_objective(update.objective(model.ent_coef))
        quadratic = QuadraticModel(region, Coordinates(), 1)
        close(quadratic.gradient(region.objective), gradient, 1e-4)
        close(quadratic.fisher_product(direction.to(model.device)), product, 1e-4)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MaskableMlpPolicy"])
@pytest.mark.parametrize("space", ["dict", "nested"])
def test_a_callback_sees_each_steps_log_probabilities(policy, space):
    seen = []
    model = collect(shake(build(TRPO, space, policy)), Each(lambda each: seen.append(each.locals["log_probs"])))
    dense = Dense(model)
    np.testing.assert_allclose(th.cat(seen).cpu(), dense.log_probs(dense(dense.weights())), atol=1e-4)


def test_samples_follow_the_distribution(fast_path):
    model = collect(shake(build(fast_path=fast_path), 0.5))
    dense = Dense(model)
    product, amount = dense(dense.weights())
    model.policy.action_net.bias.data[3:] += 0.4 - amount.mean[0].float().to(model.device)
    model.policy.log_std.data[:] = th.tensor([0.02, 0.05]).log()
    actions, _ = model.predict(np.tile(model.rollout_buffer.observations[0, 0], (4000, 1)))
    products, amounts = (np.array([action[key] for action in actions]) for key in ("product", "amount"))
    np.testing.assert_allclose(np.bincount(products, minlength=4)[1:] / 4000, product.probs[0], atol=0.03)
    np.testing.assert_allclose([amounts.mean(0), amounts.std(0)], [[0.4, 0.4], [0.02, 0.05]], rtol=0.05)
