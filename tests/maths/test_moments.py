import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from upswing.maths.statistics import Moments, explained_variance, mean_weights, standardise, weighted_mean

ROWS = 50
merge = jax.jit(Moments.merge)
inverse_deviation = jax.jit(lambda moments: moments.inverse_deviation)


def moments_of(values, weight=None):
    weight = np.ones(len(values)) if weight is None else weight
    moments = Moments.empty(1)
    for start in range(0, len(values), ROWS):
        moments = merge(moments, values[start : start + ROWS, None], weight[start : start + ROWS])
    return jax.device_get(moments)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (290, 2), (1000, 0.1), (0, 1e-12), (1e-5, 1e-6), (1e12, 1e11)])
def test_moments_match_float64_in_any_unit(offset, scale):
    drifting = np.random.default_rng(0).normal(size=20 * ROWS) + np.linspace(-2, 2, 20 * ROWS)
    values = (offset + scale * drifting).astype(np.float32)
    exact, moments = values.astype(np.float64), moments_of(values)
    assert moments.seen == len(values)
    assert_allclose(moments.mean, exact.mean(), rtol=1e-6, atol=1e-6 * scale)
    assert_allclose(moments.variance, exact.var(), rtol=1e-3)
    assert_allclose(inverse_deviation(moments), 1 / exact.std(), rtol=1e-3)


@pytest.mark.parametrize("constant", [0, 0.1, -290.15, 1e7 / 3])
def test_a_constant_has_exactly_no_variance(constant):
    moments = moments_of(np.full(3 * ROWS, constant, np.float32))
    assert_array_equal(moments.mean, np.float32(constant))
    assert_array_equal(moments.variance, 0)
    assert_array_equal(inverse_deviation(moments), 0)


def test_filler_rows_enter_no_moment():
    rng = np.random.default_rng(0)
    values, valid = rng.normal(5, 2, 4 * ROWS), rng.random(4 * ROWS) < 0.6
    valid[:ROWS] = valid[2 * ROWS : 3 * ROWS + 1] = False
    moments = moments_of(np.where(valid, values, 1e12), valid.astype(float))
    assert moments.seen == valid.sum()
    assert_allclose([moments.mean[0], moments.variance[0]], [values[valid].mean(), values[valid].var()], rtol=1e-5)


def test_batch_statistics_by_hand_with_a_filler_row():
    values, weight = np.array([1.0, 3, 5, 7, 1e6]), mean_weights(np.array([1.0, 1, 1, 1, 0]))
    assert jax.jit(weighted_mean)(values, weight) == 4
    assert jax.jit(weighted_mean)(values, mean_weights(0 * weight)) == 0
    assert_allclose(np.asarray(jax.jit(standardise)(values, weight))[:4], np.array([-3, -1, 1, 3]) / 5**0.5, rtol=1e-6)
    assert_allclose(jax.jit(explained_variance)(np.array([2.0, 2, 6, 6, 0]), values, weight), 0.8, rtol=1e-6)
    assert np.isnan(jax.jit(explained_variance)(values, np.ones(5), weight))


def test_standardising_zeros_has_a_finite_gradient():
    gradient = jax.jit(jax.grad(lambda values: standardise(values, np.full(5, 0.2))[0]))(np.zeros(5))
    assert np.isfinite(gradient).all()
