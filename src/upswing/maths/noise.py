"""Exploration noise that persists from step to step, while each step's own distribution stays as it was."""

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr
from jaxtyping import Array, PRNGKeyArray, ScalarLike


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
