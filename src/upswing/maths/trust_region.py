"""TRPO's natural-gradient step (Schulman et al. 2015, appendix C)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar, ScalarLike

Vector = Float[Array, " p"]


def conjugate_gradient(product: Callable[[Vector], Vector], target: Vector, iterations: int) -> Vector:
    """Approximately solve A·x = target for a positive definite A, given `product(v)` = A·v."""

    def step(_: int, state: tuple[Vector, Vector, Vector]) -> tuple[Vector, Vector, Vector]:
        solution, residual, direction = state
        image = product(direction)
        length = _divide(residual @ residual, direction @ image)
        remaining = residual - length * image
        turn = _divide(remaining @ remaining, residual @ residual)
        return solution + length * direction, remaining, remaining + turn * direction

    return jax.lax.fori_loop(0, iterations, step, (jnp.zeros_like(target), target, target))[0]


def natural_step(fisher: Callable[[Vector], Vector], gradient: Vector, max_kl: ScalarLike, iterations: int) -> Vector:
    """√(2δ / xᵀFx)·x with x = F⁻¹g: the best step whose quadratic KL is δ. Zero for a zero gradient."""
    direction = conjugate_gradient(fisher, gradient, iterations)
    return jnp.sqrt(_divide(2 * max_kl, direction @ fisher(direction))) * direction


def backtrack(acceptable: Callable[[Scalar], Array], ratio: ScalarLike, tries: int) -> Scalar:
    """The first of 1, ratio, ratio², … that is acceptable, or 0 if none of the first `tries` is."""

    def searching(state: tuple[Array, Array]) -> Array:
        return (state[0] < tries) & (state[1] == 0)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        fraction = jnp.asarray(ratio, jnp.float32) ** state[0]
        return state[0] + 1, jnp.where(acceptable(fraction), fraction, 0)

    return jax.lax.while_loop(searching, attempt, (jnp.int32(0), jnp.float32(0)))[1]


def _divide(numerator: ScalarLike, denominator: Scalar) -> Scalar:
    """The quotient, or 0 once the denominator has vanished."""
    return jnp.where(denominator > 1e-30, numerator / denominator, 0)
