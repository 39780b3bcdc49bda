"""The performance-difference identity and the improvement bound, on MDPs solved exactly."""

import numpy as np
import pytest

from examples.tabular_mdp import ACTIONS, GAMMA, MDP, STATES, improve


def test_the_solver_agrees_with_iterating_the_bellman_equation():
    mdp, policy = MDP(0), np.random.default_rng(0).dirichlet(np.ones(ACTIONS), STATES)
    values = np.zeros(STATES)
    for _ in range(300):
        values = (policy * (mdp.rewards + GAMMA * mdp.transitions @ values)).sum(1)
    assert mdp.solve(policy)[0] == pytest.approx(values.mean())


@pytest.mark.parametrize("seed", range(4))
def test_trpo_with_exact_advantages_improves_at_every_step(seed):
    for step in improve(seed, steps=25):
        assert step.identity == pytest.approx(step.after, abs=1e-10)
        assert step.bound <= step.after
        assert step.after > step.before
