"""Adam (Kingma and Ba 2015) on one flat vector, with the gradient's norm clipped first."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from upswing.core.stored import stored

Vector = Float[Array, " p"]

_MEAN_DECAY, _SQUARE_DECAY = 0.9, 0.999


@stored("mean", "square", "bias")
class AdamState(NamedTuple):
    mean: Vector
    square: Vector
    bias: Float[Array, "2 *p"]
    """β₁ᵗ and β₂ᵗ, kept as products so that there is no counter to overflow. Each parameter may have its own."""

    @classmethod
    def start(cls, size: int, pausable: bool = False) -> "AdamState":
        """With `pausable`, each parameter counts its own steps, so that some can sit a step out."""
        bias = jnp.ones((2, size) if pausable else 2, jnp.float32)
        return cls(jnp.zeros(size, jnp.float32), jnp.zeros(size, jnp.float32), bias)


def clip_norm(gradient: Vector, max_norm: ScalarLike | None) -> Vector:
    if max_norm is None:
        return gradient
    return gradient * (max_norm / jnp.maximum(jnp.sqrt(gradient @ gradient), max_norm))


def adam_step(
    parameters: Vector,
    gradient: Vector,
    state: AdamState,
    learning_rate: ScalarLike,
    epsilon: ScalarLike,
    max_norm: ScalarLike | None,
) -> tuple[Vector, AdamState]:
    """θ − α·m̂ / (√v̂ + ε), arranged so that each parameter costs one root and one division."""
    gradient = clip_norm(gradient, max_norm)
    mean = _MEAN_DECAY * state.mean + (1 - _MEAN_DECAY) * gradient
    square = _SQUARE_DECAY * state.square + (1 - _SQUARE_DECAY) * gradient * gradient
    bias = (state.bias.T * jnp.float32([_MEAN_DECAY, _SQUARE_DECAY])).T
    correction = jnp.sqrt(1 - bias[1])
    step = (learning_rate * correction / (1 - bias[0])) * mean / (jnp.sqrt(square) + epsilon * correction)
    return parameters - step, AdamState(mean, square, bias)
