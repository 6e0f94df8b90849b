import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from upswing.maths.distributions import Beta, Categorical, Gaussian, Joint

DRAWS = 4000
SIGNIFICANCE = 1e-4


@jax.jit
def measure(old, new, action):
    return old.log_prob(action), old.entropy(), old.kl(new)


@jax.jit
def sample(distribution, noise):
    return distribution.sample(noise)


def integrated_kl(old, new):
    """Summed over the dimensions of two frozen SciPy distributions, by integrating over the quantiles of `old`."""
    nodes, weights = np.polynomial.legendre.leggauss(200)
    angle = np.pi * (nodes + 1) / 2
    points = old.ppf((1 - np.cos(angle))[:, None] / 2)
    return (weights * np.sin(angle) * np.pi / 4) @ (old.logpdf(points) - new.logpdf(points)).sum(axis=1)


def gaussians(rng):
    mean, log_std = rng.normal(size=(2, 3)), rng.uniform(-1, 1, (2, 3))
    return [(Gaussian(m, s), stats.norm(m, np.exp(s))) for m, s in zip(mean, log_std, strict=True)]


def betas(rng):
    return [(Beta(a, b), stats.beta(a, b)) for a, b in rng.uniform(1, 12, (2, 2, 3))]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", [gaussians, betas])
def test_continuous_distributions_match_scipy(family, seed):
    rng = np.random.default_rng(seed)
    (old, old_reference), (new, new_reference) = family(rng)
    action = old_reference.rvs(random_state=rng)
    expected = (
        old_reference.logpdf(action).sum(),
        old_reference.entropy().sum(),
        integrated_kl(old_reference, new_reference),
    )
    assert_allclose(measure(old, new, action), expected, rtol=1e-4, atol=5e-5)


def test_gaussian_kl_is_accurate_for_a_tiny_change():
    old, new = Gaussian(np.zeros(3), np.zeros(3)), Gaussian(np.zeros(3), np.full(3, 1e-3))
    assert_allclose(measure(old, new, np.zeros(3))[2], 3 * (1e-3 + np.exp(-2e-3) / 2 - 0.5), rtol=1e-3)
    assert measure(old, old, np.zeros(3))[2] == 0


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (1.5, 0.3), (-3.0, 1.0), (0.0, 0.01)])
def test_squashed_entropy_is_that_of_the_action_after_tanh(mean, std):
    normal = stats.norm(mean, std)

    def integrand(u):
        return -normal.pdf(u) * (normal.logpdf(u) + 2 * np.log(np.cosh(u)))

    expected = integrate.quad(integrand, mean - 9 * std, mean + 9 * std)[0] + normal.entropy()
    half_squashed = Gaussian(np.full(2, mean), np.full(2, np.log(std)), (True, False))
    assert_allclose(measure(half_squashed, half_squashed, np.zeros(2))[1], expected, atol=1e-4)


def test_squashed_ratio_and_kl_are_those_of_the_action_after_tanh():
    def density(action, mean, std):
        """The slope of the squashed action's cumulative distribution."""
        below, above = (stats.norm.cdf(np.arctanh(action + gap), mean, std) for gap in (-1e-7, 1e-7))
        return (above - below) / 2e-7

    old, new = (Gaussian(np.full(2, m), np.full(2, np.log(s)), (True, False)) for m, s in [(0.2, 0.4), (-0.1, 0.6)])
    raw, grid = np.full(2, 0.7), np.linspace(-0.99, 0.99, 4001)
    (old_log_prob, _, kl), (new_log_prob, _, _) = measure(old, new, raw), measure(new, old, raw)
    ratio = density(np.tanh(0.7), -0.1, 0.6) / density(np.tanh(0.7), 0.2, 0.4)
    assert_allclose(float(new_log_prob) - float(old_log_prob), 2 * np.log(ratio), rtol=1e-4)
    expected = integrate.simpson(special.rel_entr(density(grid, 0.2, 0.4), density(grid, -0.1, 0.6)), x=grid)
    assert_allclose(kl, 2 * expected, rtol=1e-4)


def test_gaussian_samples_follow_scipy():
    rng = np.random.default_rng(0)
    distribution, reference = gaussians(rng)[0]
    quantiles = reference.cdf(np.asarray(sample(distribution, rng.normal(size=(DRAWS, 3)))))
    assert stats.kstest(quantiles.ravel(), "uniform").pvalue > SIGNIFICANCE
    assert_array_equal(distribution.mode(), reference.mean())


def test_beta_samples_follow_scipy():
    rng = np.random.default_rng(0)
    distribution, reference = betas(rng)[0]
    quantiles = reference.cdf(np.asarray(sample(distribution, rng.integers(2**32, size=(DRAWS, 2), dtype=np.uint32))))
    assert stats.kstest(quantiles.ravel(), "uniform").pvalue > SIGNIFICANCE
    assert_allclose(distribution.mode(), reference.mean())


@pytest.mark.parametrize("seed", range(3))
def test_masked_categorical_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    logits, allowed = 2 * rng.normal(size=(2, 2, 4)), np.array([[1, 1, 1, 1], [1, 0, 1, 1]], bool)
    old, new = (jax.jit(Categorical.from_logits)(own, allowed) for own in logits)
    p, q = special.softmax(np.where(allowed, logits, -np.inf), axis=-1)
    expected = np.log(p[0, 1] * p[1, 3]), stats.entropy(p, axis=-1).sum(), stats.entropy(p, q, axis=-1).sum()
    assert_allclose(measure(old, new, np.array([1, 3])), expected, rtol=1e-5)
    assert_array_equal(jax.jit(Categorical.mode)(old), p.argmax(axis=-1))


def test_categorical_samples_follow_their_probabilities():
    probabilities = np.array([0.1, 0.2, 0.3, 0.4])
    noise = np.random.default_rng(0).gumbel(size=(DRAWS, 1, 4))
    counts = np.bincount(np.ravel(sample(Categorical(np.log(probabilities)[None]), noise)))
    assert stats.chisquare(counts, DRAWS * probabilities).pvalue > SIGNIFICANCE


def test_one_legal_option_of_1400_is_certain_and_has_finite_gradients():
    rng = np.random.default_rng(0)
    logits, allowed = 30 * rng.normal(size=(1, 1400)), np.arange(1400) == 777

    def total(logits):
        new, old = Categorical.from_logits(logits, allowed), Categorical.from_logits(-logits, allowed)
        measured = new.log_prob(np.array([777])), new.entropy(), old.kl(new)
        return sum(measured), (measured, new.mode(), new.sample(rng.gumbel(size=(50, 1, 1400)).astype(np.float32)))

    gradient, (measured, mode, drawn) = jax.jit(jax.grad(total, has_aux=True))(logits)
    assert_array_equal(measured, 0)
    assert_array_equal(gradient, 0)
    assert_array_equal(mode, 777)
    assert_array_equal(drawn, 777)


def test_joint_is_the_product_of_its_parts():
    (old, old_normal), (new, new_normal) = gaussians(np.random.default_rng(0))
    p, q = np.array([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3]])
    old, new = Joint((old, Categorical(np.log(p)[None]))), Joint((new, Categorical(np.log(q)[None])))
    expected = (
        old_normal.logpdf(0.5).sum() + np.log(0.3),
        old_normal.entropy().sum() + stats.entropy(p),
        integrated_kl(old_normal, new_normal) + stats.entropy(p, q),
    )
    assert_allclose(measure(old, new, (np.full(3, 0.5), np.array([2]))), expected, rtol=1e-4)
    continuous, discrete = sample(old, (np.ones(3), np.array([[5.0, 0, 0]])))
    assert_allclose(continuous, old_normal.mean() + old_normal.std(), rtol=1e-5)
    assert_array_equal(discrete, [0])


def test_the_beta_kl_has_the_fisher_matrix_as_its_hessian_where_both_parameters_are_equal():
    start = np.full((2, 1), 1.7, np.float32)
    hessian = jax.jit(jax.hessian(lambda new: Beta(*start).kl(Beta(*new))))(start).reshape(2, 2)
    assert_allclose(hessian, np.eye(2) * special.polygamma(1, 1.7) - special.polygamma(1, 3.4), rtol=1e-4)
