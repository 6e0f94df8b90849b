"""Focus, upswing's own addition: standardising features and rewards over the present rollout, for one update.

The running statistics remember the wide swings of a run's start. A policy that has learned to hold a system steady
sees far smaller states and rewards, for which Adam's steps are too coarse. So the networks are rewritten in the
rollout's own units for the update, and back again after it. That changes the steps, and not what the networks compute.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from upswing.algorithms.algorithm import Algorithm
from upswing.core.spaces import Arrays
from upswing.learning.stages import Context, Proceed
from upswing.maths.statistics import Moments, mean_weights
from upswing.networks.agent import Agent, can_rewrite_inputs, rewrite_inputs, scale_values
from upswing.networks.encoder import density, side_by_side

# The limits keep a rollout in which next to nothing varies from blowing up its noise.
_FINEST_FEATURE, _FINEST_REWARD = 1 / 10, 1 / 30


def with_focus(state: None, context: Context, proceed: Proceed) -> tuple[None, Context]:
    """Runs the update on the focused agent, and changes the result back to the running units."""
    rollout = context.rollout
    focused = focus(context.agent, rollout.observation, rollout.valid_rows, context.algorithm.weigh_features)
    context = proceed(context._replace(agent=scale_values(focused, 1 / context.reward_unit)))
    return None, context._replace(agent=scale_values(unfocus(context.agent), context.reward_unit))


def reward_unit(algorithm: Algorithm, local_scale: ScalarLike, running_scale: ScalarLike) -> Array:
    """An update's reward scale, as a fraction of the running one."""
    # A novelty bonus is not scaled with the rewards, so values that include it cannot change their unit.
    if not algorithm.focus or algorithm.novelty_weight is not None:
        return jnp.float32(1)
    return jnp.clip(jnp.divide(local_scale, running_scale), _FINEST_REWARD, 1)


def focus(agent: Agent, observation: Arrays, valid: Float[Array, " n"], weigh: bool = False) -> Agent:
    """An agent with the same outputs, whose features are normalised over these observations alone."""
    encoder = agent.policy.encoder
    boxes = encoder.moments.mean.size
    if not (boxes and can_rewrite_inputs(agent)):
        return agent
    features, one_hot = side_by_side(encoder(observation)), (0, encoder.size - boxes)
    local = Moments.empty(boxes).merge(features[:, :boxes], valid)
    size = jnp.sqrt(local.variance) / encoder.relevance
    if weigh:
        absolute = mean_weights(valid) @ jnp.abs(features[:, :boxes] - local.mean)
        size /= density(absolute, local)
    centre = jnp.pad(local.mean, one_hot)
    spread = jnp.pad(jnp.clip(size, _FINEST_FEATURE, 1), one_hot, constant_values=1)
    return rewrite_inputs(agent, dataclasses.replace(encoder, focus=(centre, spread)), centre, spread)


def unfocus(agent: Agent) -> Agent:
    if agent.policy.encoder.focus is None:
        return agent
    centre, spread = agent.policy.encoder.focus
    return rewrite_inputs(agent, dataclasses.replace(agent.policy.encoder, focus=None), -centre / spread, 1 / spread)
