"""Cost limits and reference policies."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import NPG, TRPO, AdaptiveKLPPO
from sb3_trust.distributed.world import World
from sb3_trust.optim import constrained_step
from sb3_trust.step.costs import Budget
from tests.step.test_maths import actor_names, close, dense, flat
from tests.support import (
    HEADS,
    Each,
    MaskedToy,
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


class Costly(gym.Wrapper):
    """What pays also costs."""

    def __init__(self, env=None, unit=1.0):
        super().__init__(env or Toy())
        self.unit = unit

    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"cost": self.unit * float(np.sum(action)), "wear": np.float32(np.sum(action) == 1)}


@given(st.integers(0, 999), st.integers(1, 4))
def test_the_small_problem_is_solved_as_scipy_solves_it(seed, count):
    rng = np.random.default_rng(seed)
    root, gain, rows = rng.normal(size=(5, 5)), rng.normal(size=5), rng.normal(size=(count, 5))
    metric, inside = root @ root.T + 0.1 * np.eye(5), 0.02 * rng.normal(size=5)
    bounds = rows @ inside + 0.1 * rng.random(count)
    conditions = {"type": "ineq", "fun": lambda y: np.append(bounds - rows @ y, 1 - y @ metric @ y)}
    expected = optimize.minimize(lambda y: -gain @ y, inside, constraints=conditions, tol=1e-10)
    found = constrained_step(gain, metric, rows, bounds)
    assert conditions["fun"](found).min() > -1e-7
    assert gain @ found == pytest.approx(-expected.fun, abs=1e-4)


def test_an_unreachable_bound_is_approached_as_fast_as_possible():
    found = constrained_step(np.array([1.0, 1]), np.eye(2), np.array([[2.0, 0]]), np.array([-9.0]))
    assert found == pytest.approx([-1, 0], abs=1e-6)


@pytest.mark.parametrize("head", ["box", "multi_discrete"])
def test_the_constrained_step_matches_a_dense_solve(head, fast_path):
    """Against a reference, whose term has an exact gradient. With little damping, the problem is CPO's."""
    settings = {"textbook": True, "cg_max_steps": 500, "n_critic_updates": 0, "cg_damping": 0.01, "target_kl": 1e-4}
    model, other = collect(shake(make(NPG, head, fast_path=fast_path, **settings))), make(NPG, head, textbook=True)
    other.rollout_buffer, names = model.rollout_buffer, actor_names(model)
    (gradient, fisher), (theta, distributions) = dense(model, names), Reference(model).as_function(names)
    theirs = Reference(other)()

    def kl(x):
        return state_kls(distributions(x), theirs).mean()

    slope, aim = th.autograd.functional.jacobian(kl, theta), -5e-3
    model.reference_policy, model.reference_kl = other, (float(kl(theta).detach()) + aim + 1e-4) / 0.9
    x, y = th.linalg.solve(fisher + 0.01 * th.eye(len(theta)), th.stack([gradient, slope], 1)).T

    def step(multiplier):
        return (x - multiplier * y) * (2e-4 / ((x - multiplier * y) @ fisher @ (x - multiplier * y))).sqrt()

    multiplier = optimize.brentq(lambda value: float(slope @ step(value)) - aim, 0, 1e3)
    before = flat(model, names)
    model.train()
    close(flat(model, names) - before, step(multiplier), 5e-3)


class TwoStates(gym.Env):
    """Ten steps in random states. Action 1 pays 1 or 3 by the state, and costs 1 in both."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.state = 0, int(self.np_random.random() < 0.5)
        return self.state, {}

    def step(self, action):
        reward, self.time = float(action * (1 + 2 * self.state)), self.time + 1
        self.state = int(self.np_random.random() < 0.5)
        return self.state, reward, self.time == 10, False, {"cost": float(action)}


@pytest.mark.parametrize(("cls", "limit"), [(NPG, 3), (TRPO, 0), (TRPO, 7), (AdaptiveKLPPO, 0), (AdaptiveKLPPO, 3)])
def test_the_result_is_near_the_exact_optimum_of_a_small_mdp(cls, limit):
    model = make(cls, env=TwoStates(), n_steps=256, cost_limit=limit, gamma=0.5).learn(15_000)
    taken = (
        model.policy.get_distribution(th.arange(2, device=model.device)).distribution.probs[:, 1].detach().cpu().numpy()
    )
    best = -optimize.linprog([-5, -15], [[5, 5]], [limit], bounds=(0, 1)).fun
    assert 5 * taken.sum() <= limit + 0.1
    assert taken @ [5, 15] >= 0.75 * best


POLICIES = {
    "mlp": {},
    "general": {"fast_path": False},
    "masked": {"policy": "MaskableMlpPolicy"},
    "lstm": {"policy": "MlpLstmPolicy"},
    "extractor": {"policy_kwargs": {"features_extractor_class": extractor(lambda i, w: [th.nn.Linear(i, w)])}},
    "textbook": {"textbook": True, "learning_rate": 0.01},
}


@pytest.mark.parametrize("kind", POLICIES)
def test_a_policy_over_its_limits_recovers_within_the_radius(cls, kind):
    env = VecNormalize(make_vec_env(lambda: Costly((MaskedToy if kind == "masked" else Toy)()), 2))
    model = make(cls, env=env, cost_limit={"cost": 1, "wear": lambda _: 50}, gamma=0.5, **POLICIES[kind])
    for update in range(10):
        kl = float(measured_update(model).mean())
        assert kl == pytest.approx(log(model, "kl_divergence_loss"), rel=2e-3, abs=1e-8)
        assert kl <= (1 if cls is TRPO else model.max_kl_factor) * log(model, "target_kl") * 1.001
        assert update or (log(model, "is_recovery"), log(model, "cost_limit"), log(model, "wear_limit")) == (1, 1, 50)
    assert model.rollout_buffer.actions.mean() < 0.93


def test_the_unit_of_the_cost_makes_no_difference(cls):
    small, large = (make(cls, env=Costly(unit=unit), cost_limit=5 * unit).learn(256) for unit in (1e-3, 1e4))
    inputs = th.randn(20, 3, device=small.device)
    th.testing.assert_close(
        *(x.policy.get_distribution(inputs).distribution.probs for x in (small, large)), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("length", [7, 64, 5000])
def test_the_estimate_is_an_episodes_cost_whatever_its_length(length):
    """The whole cost comes in the first steps of an episode."""
    budget, time = Budget(), np.arange(12_032).reshape(-1, 64, 1) % length
    for steps in time:
        budget = budget.observe(2.0 * (steps < 5), steps == length - 1, True, World())
    assert (budget.estimate, budget.mean_episode_cost()) == pytest.approx((10, 10), rel=0.02)


@pytest.mark.parametrize("bad", ["missing", np.nan, "high", [1, 2]])
def test_a_bad_cost_is_named(cls, bad):
    class Spoiled(Costly):
        def step(self, action):
            *result, info = super().step(action)
            return *result, info if self.env.total != 6 else {} if bad == "missing" else {"wear": bad}

    model = make(cls, env=make_vec_env(iter([Costly(), Spoiled()]).__next__, 2), cost_limit={"wear": 1})
    with pytest.raises(ValueError, match=r"info\['wear'\].*at step 5 of the rollout, in environment 1"):
        model.learn(64)


@pytest.mark.parametrize(
    "kwargs",
    [{"cost_limit": x} for x in (-1, "25", {}, {1: 2}, {"a": None}, dict.fromkeys("abcdefghi", 1), {"a": lambda _: -1})]
    + [{"reference_kl": 0.1}, {"reference_policy": 3}],
)
def test_bad_limits_are_named(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        make(**kwargs)


def test_a_reference_for_other_spaces_is_refused():
    with pytest.raises(ValueError, match=r"reference_policy.*action_space"):
        make(reference_policy=make(head="box"))


def test_a_constrained_model_goes_on_exactly_after_loading_and_opens_in_ppo(cls, tmp_path):
    model = make(cls, env=Costly(), cost_limit=5, reference_policy=shake(make()), reference_kl=0.5).learn(192)
    model.save(tmp_path / "model")
    cls.load(tmp_path / "model").save(tmp_path / "model")
    loaded = cls.load(tmp_path / "model", Costly(), device=model.device)
    assert same(weights(PPO.load(tmp_path / "model", device=model.device)), weights(model))
    for each in (model, loaded):
        each.set_random_seed(5)
        each.learn(128)
    assert same(weights(loaded), weights(model))


KINDS = [(None, head) for head in HEADS] + [("MaskableMlpPolicy", "multi_discrete"), ("MlpLstmPolicy", "box")]


@pytest.mark.parametrize(("policy", "head"), KINDS)
def test_the_logged_kl_to_the_reference_is_the_true_one(policy, head):
    other = shake(make(TRPO, head, policy=policy, n_envs=2).learn(1))
    model = make(TRPO, head, policy=policy, n_envs=2, reference_policy=other.policy).learn(1)
    other.rollout_buffer = model.rollout_buffer
    expected = state_kls(Reference(model)(), Reference(other)()).mean().item()
    assert log(model, "reference_kl") == pytest.approx(expected, rel=2e-3)


def update_within_reference_limit(model):
    """New states may put the KL over its limit, but a step may not. Returns the KL."""
    before = Reference(collect(model))
    model.train()
    reference = Reference(model)
    reference.policy.load_state_dict(model.reference_policy.state_dict())
    kl = log(model, "reference_kl")
    assert kl <= max(model.reference_kl, state_kls(before(), reference()).mean().item()) * 1.001
    return kl


@pytest.mark.parametrize("head", ["box", "discrete"])
def test_the_policy_improves_up_to_its_limit_from_the_reference(cls, head, tmp_path):
    make(PPO, head).save(tmp_path / "clone")
    model = cls.load(
        tmp_path / "clone",
        make(head=head).env,
        reference_policy=tmp_path / "clone",
        reference_kl=0.05,
        n_steps=128,
        gamma=0.5,
    )
    before, seen = weights(model), [update_within_reference_limit(model) for _ in range(12)]
    assert max(seen) <= 0.052 and np.mean(seen[-6:]) <= 0.05 and seen[-1] > 0.02
    (actions,) = Reference(model)()
    assert actions.loc.mean() > 0.05 if head == "box" else (actions.probs @ th.arange(3.0).double()).mean() > 1.05
    assert same(model.reference_policy.state_dict(), {name: value.cpu() for name, value in before.items()})


def test_a_trained_actor_waits_for_its_untrained_critic(cls):
    model = make(cls, target_kl=0.02)
    model.policy.mlp_extractor.policy_net[0].weight.data += 0.1
    radii = [log(model.learn(1, reset_num_timesteps=False), "target_kl") for _ in range(11)]
    assert radii[0] <= 2e-4 * 1.001 and radii == sorted(radii) and radii[-1] == 0.02


def test_the_entropy_bonus_takes_a_schedule(cls):
    constant, scheduled = (make(cls, ent_coef=x).learn(32) for x in (0.5, lambda progress: 0.5 + progress))
    assert same(weights(constant), weights(scheduled))


def test_a_change_of_scale_does_not_take_the_policy_past_its_reference_limit(cls):
    def scaled(factor):
        return make_vec_env(lambda: gym.wrappers.TransformObservation(Toy(), lambda x: factor * x, None))

    model = make(cls, env=scaled(1)).learn(256)
    model.set_env(scaled(5))
    model.reference_policy, model.reference_kl = model.policy, 1e-3
    for _ in range(8):
        update_within_reference_limit(model)


def test_costs_survive_one_rollout_with_edited_advantages(cls):
    def edit_once(callback):
        callback.model.rollout_buffer.advantages *= 1 + (callback.num_timesteps == 128)

    assert make(cls, env=Costly(), cost_limit=5).learn(256, Each(rollout_end=edit_once))._replay.first == 64
