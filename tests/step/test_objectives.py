"""Users' terms in the objective, and entropies of their own."""

import pytest
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust import NPG, TRPO
from tests.support import log, make, measured_update, shake, weights


def entropy(policy, samples):
    return 0.3 * policy.evaluate_actions(samples.observations, samples.actions, **samples.extras)[2]


@pytest.mark.parametrize("policy", ["MlpPolicy", "MaskableMlpPolicy", "MlpLstmPolicy"])
def test_a_term_acts_as_the_built_in_one_that_it_copies(cls, policy, fast_path):
    built_in, own = (
        shake(make(cls, policy=policy, n_envs=2, fast_path=fast_path, **kwargs)).learn(128)
        for kwargs in ({"ent_coef": 0.3}, {"objective_terms": {"mine": entropy}})
    )
    th.testing.assert_close(weights(own), weights(built_in), atol=1e-3, rtol=1e-3)
    assert log(own, "term_mine") == pytest.approx(0.3 * log(built_in, "entropy"), rel=1e-4)


def test_a_term_can_be_the_surrogate():
    def surrogate(policy, samples):
        log_probs = policy.evaluate_actions(samples.observations, samples.actions)[1]
        return (log_probs - samples.old_log_prob).exp() * samples.advantages

    model = make(objective_terms={"again": surrogate}).learn(64)
    assert log(model, "term_again") == pytest.approx(log(model, "policy_objective"), rel=1e-4)


def test_a_strong_term_is_followed_within_the_radius(cls):
    def prefer_zero(policy, samples):
        return 100 * policy.get_distribution(th.randn(8, 3).to(policy.device)).distribution.logits[:, 0].mean()

    model, seen = make(cls, objective_terms={"zero": prefer_zero}), []
    for _ in range(4):
        kl = float(measured_update(model).mean())
        assert kl == pytest.approx(log(model, "kl_divergence_loss"), rel=1e-3)
        assert kl <= (1 if cls is TRPO else 3) * log(model, "target_kl")
        seen.append(log(model, "term_zero"))
    assert seen[-1] > seen[0] + 10


@pytest.mark.parametrize(("cls", "rejected"), [(TRPO, True), (NPG, False)])
def test_the_line_search_weighs_a_term_that_the_gradient_cannot_see(cls, rejected):
    def stay_close(policy, samples):
        return -1e3 * policy.action_net.bias.square().sum()

    model = make(cls, objective_terms={"close": stay_close}).learn(64)
    assert (log(model, "backtracks") > 3) == rejected


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda *_: 1.0, "not float"),
        (lambda *_: th.zeros(2, 5), r"shape \(2, 5\)"),
        (lambda *_: th.tensor(th.nan), "nan"),
    ],
)
def test_a_bad_term_is_named(cls, term, message):
    with pytest.raises(ValueError, match=f"'(term_)?bad'.*{message}"):
        make(cls, objective_terms={"bad": term}).learn(64)


def test_terms_are_saved(cls, tmp_path):
    make(cls, objective_terms={"mine": entropy}).save(tmp_path / "model")
    assert log(cls.load(tmp_path / "model", make().env, n_steps=64).learn(64), "term_mine") > 0


@pytest.mark.parametrize("sign", [1, -1])
def test_an_overridden_entropy_is_obeyed(cls, sign):
    class Bonus(ActorCriticPolicy):
        def evaluate_actions(self, obs, actions):
            values, log_probs, _ = super().evaluate_actions(obs, actions)
            return values, log_probs, sign * self.action_dist.distribution.probs[:, 0]

    model = make(cls, policy=Bonus, ent_coef=50).learn(384)
    probs = model.policy.get_distribution(th.tensor(model.rollout_buffer.observations[:, 0]).to(model.device))
    assert sign * (probs.distribution.probs[:, 0].mean() - 1 / 3) > 0.05
    assert sign * log(model, "entropy") > 0
