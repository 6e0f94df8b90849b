"""A surrogate of your own, for ppo or penalty-ppo.

    upswing train Pendulum-v1 --surrogate examples/custom_surrogate.py:quadratic_surrogate

It names any of `ratio`, `advantage`, `kl`, `clip_range` and `kl_weight`, and gives each sample's objective.
"""

import jax.numpy as jnp
from jax import Array


def quadratic_surrogate(ratio: Array, advantage: Array, clip_range: Array) -> Array:
    """r·A − |A|·(r − 1)² / 2ε. It peaks where clipping would begin, and pulls back a ratio that goes further."""
    return ratio * advantage - jnp.abs(advantage) * (ratio - 1) ** 2 / (2 * clip_range)
