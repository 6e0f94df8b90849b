import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from upswing.maths.surrogates import band_factor, clipped_surrogate, kl_penalised_surrogate, plain_surrogate

RATIO = np.array([0.5, 1.0, 1.5, 0.5, 1.0, 1.5], np.float32)
ADVANTAGE = np.array([2, 2, 2, -2, -2, -2], np.float32)


def test_surrogates_by_hand():
    assert_allclose(plain_surrogate(RATIO, ADVANTAGE), [1, 2, 3, -1, -2, -3])
    assert_allclose(jax.jit(clipped_surrogate)(RATIO, ADVANTAGE, 0.2), [1, 2, 2.4, -1.6, -2, -3], rtol=1e-6)
    assert_allclose(kl_penalised_surrogate(RATIO, ADVANTAGE, np.arange(6), 0.5), [1, 1.5, 2, -2.5, -4, -5.5])


def test_clipping_stops_the_gradient_only_where_the_ratio_has_gone_too_far_the_right_way():
    gradients = jax.jit(jax.grad(lambda *both: clipped_surrogate(*both, 0.2).sum(), (0, 1)))(RATIO, ADVANTAGE)
    assert_allclose(gradients, [[2, 2, 0, 0, -2, -2], [0.5, 1, 1.2, 0.8, 1, 1.5]], rtol=1e-6)


@pytest.mark.parametrize("clip_range", [0.0, 0.1, 0.3, 2.0])
def test_clipped_surrogate_is_the_papers_formula(clip_range):
    rng = np.random.default_rng(0)
    ratio, advantage = rng.lognormal(size=500), rng.normal(size=500)
    expected = np.minimum(ratio * advantage, np.clip(ratio, 1 - clip_range, 1 + clip_range) * advantage)
    assert_allclose(jax.jit(clipped_surrogate)(ratio, advantage, clip_range), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("measured", "target", "factor"),
    [(0, 3, 0.5), (1.99, 3, 0.5), (2, 3, 1), (4.5, 3, 1), (4.51, 3, 2), (1, 0, 2), (0, 0, 1)],
)
def test_band_factor(measured, target, factor):
    assert jax.jit(band_factor)(float(measured), float(target)) == factor
