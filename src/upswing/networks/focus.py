"""Rewriting an agent to read features that are standardised over the samples of one update, and back again."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from upswing.core.spaces import Arrays
from upswing.maths.statistics import Moments, mean_weights
from upswing.networks.agent import Agent, can_rewrite_inputs, rewrite_inputs
from upswing.networks.encoder import density, side_by_side

# The limit keeps samples in which next to nothing varies from blowing up their noise.
_FINEST_FEATURE = 1 / 10


def focus(
    agent: Agent, observation: Arrays, valid: Float[Array, " n"], weigh: bool = False, is_on: ArrayLike = True
) -> Agent:
    """An agent with the same outputs, whose features are normalised over these observations alone if `is_on`."""
    encoder = agent.policy.encoder
    boxes = encoder.moments.mean.size
    if not (boxes and can_rewrite_inputs(agent)):
        return agent

    def measure() -> tuple[Array, Array]:
        features = side_by_side(encoder(observation))[:, :boxes]
        local = Moments.empty(boxes).merge(features, valid)
        size = jnp.sqrt(local.variance) / encoder.relevance
        if weigh:
            size /= density(mean_weights(valid) @ jnp.abs(features - local.mean), local)
        return local.mean, jnp.clip(size, _FINEST_FEATURE, 1)

    def unchanged() -> tuple[Array, Array]:
        return jnp.zeros(boxes, jnp.float32), jnp.ones(boxes, jnp.float32)

    centre, spread = measure() if is_on is True else jax.lax.cond(is_on, measure, unchanged)
    one_hot = 0, encoder.size - boxes
    centre, spread = jnp.pad(centre, one_hot), jnp.pad(spread, one_hot, constant_values=1)
    return rewrite_inputs(agent, dataclasses.replace(encoder, focus=(centre, spread)), centre, spread)


def unfocus(agent: Agent) -> Agent:
    if agent.policy.encoder.focus is None:
        return agent
    centre, spread = agent.policy.encoder.focus
    return rewrite_inputs(agent, dataclasses.replace(agent.policy.encoder, focus=None), -centre / spread, 1 / spread)
