import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from upswing.algorithms.parts.optimisers import adam_state, adam_step, clip_norm
from upswing.maths.trust_region import backtrack, conjugate_gradient, natural_step

SIZE = 6


@jax.jit
def solve(matrix, target, iterations):
    return conjugate_gradient(lambda v: matrix @ v, target, iterations)


@jax.jit
def step_within(matrix, gradient, max_kl):
    return natural_step(lambda v: matrix @ v, gradient, max_kl, 20)


def problem(seed):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(SIZE, SIZE))
    return factor @ factor.T + np.eye(SIZE), rng.normal(size=SIZE)


@pytest.mark.parametrize("iterations", [SIZE, 200])
@pytest.mark.parametrize("seed", range(3))
def test_conjugate_gradient_solves_the_system_and_stays_there(seed, iterations):
    matrix, target = problem(seed)
    assert_allclose(solve(matrix, target, iterations), np.linalg.solve(matrix, target), atol=1e-4)


def test_one_conjugate_gradient_iteration_is_an_exact_line_search():
    matrix, target = problem(0)
    assert_allclose(solve(matrix, target, 1), target * (target @ target) / (target @ matrix @ target), rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_natural_step_reaches_the_trust_regions_edge_whatever_the_gradients_size(scale):
    matrix, gradient = problem(0)
    direction = np.linalg.solve(matrix, gradient)
    expected = direction * np.sqrt(2 * 0.01 / (direction @ matrix @ direction))
    assert_allclose(step_within(matrix, scale * gradient, 0.01), expected, atol=1e-6)


def test_a_zero_gradient_or_matrix_gives_a_zero_step():
    matrix, gradient = problem(0)
    assert_array_equal(step_within(matrix, 0 * gradient, 0.01), 0)
    assert_array_equal(step_within(0 * matrix, gradient, 0.01), 0)


def test_backtracking_takes_the_first_acceptable_fraction():
    search = jax.jit(lambda limit: backtrack(lambda fraction: fraction <= limit, 0.5, 4))
    assert_allclose([search(limit) for limit in (2.0, 0.3, 0.13, 0.12, np.nan)], [1, 0.25, 0.125, 0, 0], rtol=1e-6)


@pytest.mark.parametrize(("epsilon", "max_norm", "beta"), [(1e-8, None, 0.9), (0.1, None, 0.0), (0.1, 2.0, 0.5)])
def test_adam_matches_the_papers_algorithm(epsilon, max_norm, beta):
    rng = np.random.default_rng(0)
    found = expected = rng.normal(size=SIZE)
    state, mean, square = adam_state(np.float32(found)), 0, 0
    for time in range(1, 101):
        gradient = rng.normal(0.3, 1, SIZE) * (time != 1)
        found, state = jax.jit(adam_step)(found, clip_norm(np.float32(gradient), max_norm), state, 0.01, epsilon, beta)
        if max_norm and np.linalg.norm(gradient) > max_norm:
            gradient = gradient * max_norm / np.linalg.norm(gradient)
        mean, square = beta * mean + (1 - beta) * gradient, 0.999 * square + 0.001 * gradient**2
        expected = expected - 0.01 * (mean / (1 - beta**time)) / (np.sqrt(square / (1 - 0.999**time)) + epsilon)
        assert_allclose(found, expected, atol=1e-5)
