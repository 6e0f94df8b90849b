"""Statistics over the valid rows of a batch. A `weight` is 0 on padding, and sums to 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from upswing.core.stored import stored

Rows = Float[Array, " n"]


def mean_weights(valid: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """Equal weights on the valid rows that sum to 1, or all 0. Dividing now keeps a sum out of each gradient step."""
    valid = (valid > 0).astype(jnp.float32)
    return valid / jnp.maximum(valid.sum(axis=-1, keepdims=True), 1)


def weighted_mean(values: Rows, weight: Rows) -> Scalar:
    return jnp.sum(values * weight)


def weighted_variance(values: Rows, weight: Rows) -> Scalar:
    return weighted_mean(jnp.square(_centre(values, weight)), weight)


def standardise(values: Rows, weight: Rows) -> Rows:
    """(x − mean) / deviation. Equal values give 0 with no gradient, where theirs would be huge and arbitrary."""
    centred = _centre(values, weight)
    variance = weighted_mean(jnp.square(centred), weight)
    return centred / jnp.where(variance > 0, jnp.sqrt(variance + 1e-16), jnp.inf)


def _centre(values: Rows, weight: Rows) -> Rows:
    """Measuring from the largest real value makes equal values exactly 0, where their rounded mean would not."""
    largest = jnp.max(jnp.where(weight > 0, jax.lax.stop_gradient(values), -jnp.inf))
    shifted = jnp.where(weight > 0, values - largest, 0)
    return shifted - weighted_mean(shifted, weight)


def explained_variance(prediction: Rows, target: Rows, weight: Rows) -> Scalar:
    """1 − Var(target − prediction) / Var(target), or NaN where the target is constant."""
    variance = weighted_variance(target, weight)
    return jnp.where(variance > 0, 1 - weighted_variance(target - prediction, weight) / variance, jnp.nan)


@stored("seen", "mean", "variance")
class Moments(NamedTuple):
    """The running mean and variance of each of d features."""

    seen: Scalar
    mean: Float[Array, " d"]
    variance: Float[Array, " d"]

    @classmethod
    def empty(cls, size: int) -> "Moments":
        return cls(*(np.zeros(shape, np.float32) for shape in ((), size, size)))  # type: ignore[arg-type]

    def merge(self, values: Float[Array, "n d"], weight: Float[Array, " n"]) -> "Moments":
        """The moments of everything seen so far together with `values` (Chan's pairwise update)."""
        count = jnp.sum(weight)
        # Measuring from one of the values keeps a large offset from eating float32's digits, and a constant exact.
        origin = values[jnp.argmax(weight)]
        shifted = jnp.where(weight[:, None] > 0, values - origin, 0)
        shift = jnp.sum(shifted, axis=0) / jnp.maximum(count, 1)
        variance = jnp.sum(jnp.square(shifted - shift) * weight[:, None], axis=0) / jnp.maximum(count, 1)
        share = count / jnp.maximum(self.seen + count, 1)
        gap = origin + shift - self.mean
        pooled = (1 - share) * self.variance + share * variance + share * (1 - share) * gap * gap
        return Moments(self.seen + count, self.mean + share * gap, pooled)

    @property
    def inverse_deviation(self) -> Float[Array, " d"]:
        """1/σ with no added ε, so that any unit of measure works. A feature that never varied gets 0."""
        varied = self.variance > 0
        return jnp.where(varied, 1 / jnp.sqrt(jnp.where(varied, self.variance, 1.0)), 0.0)
