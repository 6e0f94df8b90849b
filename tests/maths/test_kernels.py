import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

from upswing.maths.kernels import affine, convolve, tanh


def test_tanh_and_its_slope_match_numpy_at_every_scale():
    x = np.float32(np.r_[np.linspace(-12, 12, 200_001), np.logspace(-30, 30, 601), np.inf, -np.inf])
    y, slope = jax.jit(jax.vmap(jax.value_and_grad(tanh)))(x)
    assert_allclose(y, np.tanh(np.float64(x)), rtol=2e-6)
    assert_allclose(slope, 1 - np.tanh(np.float64(x)) ** 2, atol=4e-6)
    assert np.abs(y).max() <= 1 and np.isnan(jax.jit(tanh)(np.nan))


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 3), (1, 1), (8, 20), (9, 20), (20, 2), (20, 16)])
def test_each_form_of_a_layer_has_the_usual_value_and_gradient(inputs, outputs):
    rng = np.random.default_rng(0)
    x, weight, bias, upstream = (rng.normal(size=s) for s in [(5, inputs), (inputs, outputs), outputs, (5, outputs)])

    @jax.jit
    def both(x, weight, bias, upstream):
        value, pull_back = jax.vjp(affine, x, weight, bias)
        return value, *pull_back(upstream), jax.jvp(affine, (x, weight, bias), (x, -3 * weight, bias))[1]

    expected = x @ weight + bias, upstream @ weight.T, x.T @ upstream, upstream.sum(axis=0), bias - 2 * x @ weight
    for found, wanted in zip(both(x, weight, bias, upstream), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (8, 4)])
def test_a_convolution_is_scipys_correlation(size, stride):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.normal(size=shape).astype("f") for shape in ((2, 17, 14, 3), (size, size, 3, 2), 2))
    maps = [signal.correlate(x, kernel[None], "valid") for kernel in np.moveaxis(weight, 3, 0)]
    found = jax.jit(convolve, static_argnums=(3, 4))(x, weight.reshape(-1, 2), bias, size, stride)
    np.testing.assert_allclose(found, np.concatenate(maps, axis=3)[:, ::stride, ::stride] + bias, atol=1e-4)
