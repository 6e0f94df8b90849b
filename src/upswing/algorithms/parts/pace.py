"""The actor's pace: the share of its learning rate that keeps its updates near `kl_limit`."""

import jax.numpy as jnp
from jaxtyping import Scalar, ScalarLike

from upswing.settings.algorithms import PacedSettings

_CHANGE, _SLOWEST = (0.5, 1.2), 0.01


def next_actor_pace(settings: PacedSettings, kl: ScalarLike) -> Scalar:
    """The KL grows with the square of a step. As a policy narrows, steps of one size would move it ever further."""
    if settings.kl_limit is None:
        return jnp.float32(1)
    factor = jnp.sqrt(settings.kl_limit / jnp.maximum(kl, 1e-12))
    return jnp.clip(settings.actor_pace * jnp.clip(factor, *_CHANGE), _SLOWEST, 1)
