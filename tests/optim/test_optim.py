import math

import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust.optim import backtrack, coefficient_factor, conjugate_gradient, scale_within


@given(st.integers(1, 8), st.integers(0, 1000), st.floats(0.01, 1), st.integers(-30, 30))
def test_cg_matches_a_dense_solve_at_any_scale(size, seed, damping, exponent):
    generator = th.Generator().manual_seed(seed)
    root, b = th.randn(size, size, generator=generator).double(), th.randn(size, generator=generator).double()
    matrix, b = root @ root.T, b * 10.0**exponent
    solution = conjugate_gradient(matrix.mv, b, damping, max_steps=50, tolerance=1e-10)
    th.testing.assert_close(solution.x, th.linalg.solve(matrix + damping * th.eye(size).double(), b), rtol=1e-5, atol=0)


def test_cg_reports_its_true_residual():
    matrix, b = th.diag(th.arange(1.0, 9)).double(), th.ones(8).double()
    x, steps, residual = conjugate_gradient(matrix.mv, b, 0, max_steps=2)
    assert steps == 2
    assert residual == pytest.approx(float((b - matrix @ x).norm() / b.norm()))


@pytest.mark.parametrize("curvature", [0, -1, math.nan, math.inf])
def test_cg_gives_no_direction_without_positive_curvature(curvature):
    solution = conjugate_gradient(lambda v: curvature * v, th.ones(3), 0, 10)
    assert solution.steps == 0
    assert not solution.x.any()


def test_backtracking_takes_the_first_acceptable_fraction():
    assert backtrack(lambda fraction: fraction < 0.3, 0.5, 10) == (0.25, 2)
    assert backtrack(lambda fraction: fraction < 0.3, 0.5, 2) == (0, 2)


@pytest.mark.parametrize(("kl", "factor"), [(0.006, 0.5), (0.007, 1), (0.015, 1), (0.016, 2), (math.nan, 2)])
def test_controller(kl, factor):
    assert coefficient_factor(kl, 0.01) == factor


def test_a_coefficient_stops_at_its_bounds_and_comes_back():
    assert scale_within(8, 2, (1, 10)) == 10
    assert scale_within(10, 0.5, (1, 10)) == 5
    assert [scale_within(100, factor, (1, 10)) for factor in (0.5, 1, 2)] == [50, 100, 100]
