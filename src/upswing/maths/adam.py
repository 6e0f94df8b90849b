"""Optax's Adam (Kingma and Ba 2015) on one flat vector, where a step is a few large operations."""

import optax
from jaxtyping import Array, Float, ScalarLike

from upswing.core.stored import stored

Vector = Float[Array, " p"]
stored("count", mu="mean", nu="square")(optax.ScaleByAdamState)


def adam_state(parameters: Vector) -> optax.ScaleByAdamState:
    return optax.scale_by_adam().init(parameters)


def clip_norm(gradient: Vector, max_norm: ScalarLike | None) -> Vector:
    return gradient if max_norm is None else optax.clip_by_global_norm(max_norm).update(gradient, ())[0]


def adam_step(
    parameters: Vector, gradient: Vector, state: optax.ScaleByAdamState, rate: ScalarLike, epsilon: ScalarLike
) -> tuple[Vector, optax.ScaleByAdamState]:
    """θ − α·m̂ / (√v̂ + ε). Each parameter may have its own learning rate α."""
    direction, state = optax.scale_by_adam(eps=epsilon).update(gradient, state)
    return parameters - rate * direction, state
