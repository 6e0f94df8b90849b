"""What the classic-control tasks share."""

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, ArrayLike

Step = tuple[Array, Array, ArrayLike, ArrayLike, ArrayLike]
"""state, observation, reward, terminated, truncated"""


def symmetric_box(*limits: float) -> spaces.Box:
    high = np.array(limits, np.float32)
    return spaces.Box(-high, high)


def wrap_angle(angle: Array) -> Array:
    """The same direction, between −π and π."""
    return angle - 2 * jnp.pi * jnp.floor((angle + jnp.pi) / (2 * jnp.pi))
