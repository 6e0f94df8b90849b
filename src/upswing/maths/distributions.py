"""Action distributions. Each is a pytree of its parameters, with any leading batch axes.

A sample is a function of noise drawn beforehand, so that no random numbers are made inside a step loop.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, digamma, log_ndtr
from jaxtyping import Array, Float, Int, PRNGKeyArray, ScalarLike

from upswing.core.stored import stored

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# A finite stand-in for −∞ keeps 0·log 0, and every gradient, at 0.
_EXCLUDED = -1e9
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(32)


@stored("mean", "log_std")
class Gaussian(eqx.Module):
    """Independent normals. The dimensions marked `squashed` pass through tanh on their way to the env.

    Samples are kept before the tanh, where its Jacobian cancels in a probability ratio and in the KL.
    """

    mean: Float[Array, "*batch d"]
    log_std: Float[Array, "*batch d"]
    squashed: tuple[bool, ...] = eqx.field(static=True, default=())

    def sample(self, noise: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, action: Array) -> Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return jnp.sum(-0.5 * z * z - self.log_std - _LOG_ROOT_TWO_PI, axis=-1)

    def entropy(self) -> Array:
        return jnp.sum(self._entropies(), axis=-1)

    def entropy_shortfall(self, level: ScalarLike) -> Array:
        return jnp.log(2 * level) - self._entropies()

    def _entropies(self) -> Array:
        """Exact for a normal; tanh adds E[log(1 − tanh² u)], taken by Gauss–Hermite quadrature."""
        entropy = self.log_std + _LOG_ROOT_TWO_PI + 0.5
        if any(self.squashed):
            u = self.mean[..., None] + jnp.exp(self.log_std)[..., None] * _NODES.astype(np.float32)
            log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
            expected = log_slope @ (_NODE_WEIGHTS / _NODE_WEIGHTS.sum()).astype(np.float32)
            entropy += jnp.where(np.array(self.squashed), expected, 0)
        return entropy

    def kl(self, other: "Gaussian") -> Array:
        """KL(self‖other). expm1 keeps it accurate when the two are close."""
        log_ratio = self.log_std - other.log_std
        z = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return jnp.sum(0.5 * (jnp.expm1(2 * log_ratio) + z * z) - log_ratio, axis=-1)


@jax.custom_jvp
def _log_beta(a: Array, b: Array) -> Array:
    """JAX's `betaln` sorts its arguments, which makes its Hessian wrong at a = b, where every policy starts."""
    return betaln(a, b)


@_log_beta.defjvp
def _log_beta_tangent(point: tuple[Array, Array], direction: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, b), (da, db) = point, direction
    total = digamma(a + b)
    return _log_beta(a, b), (digamma(a) - total) * da + (digamma(b) - total) * db


@stored("alpha", "beta")
class Beta(eqx.Module):
    """Independent Beta distributions on (0, 1). Its noise is the data of one key per sample."""

    alpha: Float[Array, "*batch d"]
    beta: Float[Array, "*batch d"]

    def sample(self, noise: Array) -> Array:
        def draw(key: Array, alpha: Array, beta: Array) -> Array:
            return jax.random.beta(jax.random.wrap_key_data(key, impl="threefry2x32"), alpha, beta, dtype=alpha.dtype)

        sample = jnp.vectorize(draw, signature="(k),(d),(d)->(d)")(noise, self.alpha, self.beta)
        return jnp.clip(sample, 1e-6, 1 - 1e-6)

    def mode(self) -> Array:
        """The mean, which is the usual deterministic action and is defined for a flat density too."""
        return self.alpha / (self.alpha + self.beta)

    def log_prob(self, action: Array) -> Array:
        kernel = (self.alpha - 1) * jnp.log(action) + (self.beta - 1) * jnp.log1p(-action)
        return jnp.sum(kernel - _log_beta(self.alpha, self.beta), axis=-1)

    def entropy(self) -> Array:
        return jnp.sum(self._cross_entropies(self), axis=-1)

    def entropy_shortfall(self, level: ScalarLike) -> Array:
        return jnp.log(level) - self._cross_entropies(self)

    def kl(self, other: "Beta") -> Array:
        return jnp.sum(self._cross_entropies(other), axis=-1) - self.entropy()

    def _cross_entropies(self, other: "Beta") -> Array:
        total = digamma(self.alpha + self.beta)
        kernel = (other.alpha - 1) * (digamma(self.alpha) - total) + (other.beta - 1) * (digamma(self.beta) - total)
        return _log_beta(other.alpha, other.beta) - kernel


@stored("log_probs")
class Categorical(eqx.Module):
    """k independent choices among up to n options. Its noise is Gumbel."""

    log_probs: Float[Array, "*batch k n"]

    @classmethod
    def from_logits(cls, logits: Array, allowed: np.ndarray | Array | None = None) -> "Categorical":
        return cls(jax.nn.log_softmax(logits if allowed is None else jnp.where(allowed, logits, _EXCLUDED)))

    def sample(self, noise: Array) -> Int[Array, "*batch k"]:
        return jnp.argmax(self.log_probs + noise, axis=-1).astype(jnp.int32)

    def mode(self) -> Int[Array, "*batch k"]:
        return jnp.argmax(self.log_probs, axis=-1).astype(jnp.int32)

    def log_prob(self, action: Array) -> Array:
        chosen = action[..., None] == jnp.arange(self.log_probs.shape[-1])
        return jnp.sum(jnp.where(chosen, self.log_probs, 0), axis=(-2, -1))

    def entropy(self) -> Array:
        return -jnp.sum(jnp.exp(self.log_probs) * self.log_probs, axis=(-2, -1))

    def entropy_shortfall(self, level: ScalarLike) -> Array:
        legal = jnp.sum(self.log_probs > _EXCLUDED / 2, axis=-1)
        return level * jnp.log(legal) + jnp.sum(jnp.exp(self.log_probs) * self.log_probs, axis=-1)

    def kl(self, other: "Categorical") -> Array:
        return jnp.sum(jnp.exp(self.log_probs) * (self.log_probs - other.log_probs), axis=(-2, -1))


RawAction = tuple[Array, ...]


@stored("parts")
class Joint(NamedTuple):
    """The product of independent parts: a continuous one, a discrete one, or both."""

    parts: tuple[Any, ...]

    def sample(self, noise: tuple[Array, ...]) -> RawAction:
        return tuple(part.sample(own) for part, own in zip(self.parts, noise, strict=True))

    def mode(self) -> RawAction:
        return tuple(part.mode() for part in self.parts)

    def log_prob(self, action: RawAction) -> Array:
        return _total([part.log_prob(own) for part, own in zip(self.parts, action, strict=True)])

    def entropy(self) -> Array:
        return _total([part.entropy() for part in self.parts])

    def entropy_shortfall(self, level: ScalarLike) -> Float[Array, "*batch elements"]:
        """For each element of the action, the entropy that `level` stands for less its own.

        A number's level is the share of its range that a uniform distribution of that entropy would cover.
        A choice's is its entropy over that of a uniform choice among the legal options.
        """
        return jnp.concatenate([part.entropy_shortfall(level) for part in self.parts], axis=-1)

    def kl(self, other: "Joint") -> Array:
        """The exact KL(self‖other)."""
        return _total([part.kl(theirs) for part, theirs in zip(self.parts, other.parts, strict=True)])


def _total(terms: list[Array]) -> Array:
    return sum(terms[1:], terms[0])


def correlated_normal(key: PRNGKeyArray, shape: tuple[int, ...], correlation: ScalarLike) -> Array:
    """zₜ = ρ·zₜ₋₁ + √(1 − ρ²)·ξₜ along the first axis, so every zₜ is a standard normal."""
    fresh = jax.random.normal(key, (shape[0] + 1, *shape[1:]), jnp.float32)

    def step(previous: Array, new: Array) -> tuple[Array, Array]:
        current = correlation * previous + jnp.sqrt(1 - jnp.square(correlation)) * new
        return current, current

    return jax.lax.scan(step, fresh[0], fresh[1:])[1]


def normal_to_gumbel(z: Array) -> Array:
    """The Gumbel value at the same quantile."""
    return -jnp.log(jnp.maximum(-log_ndtr(z), 1e-30))
