"""Focus, upswing's own addition: standardising features and rewards over the present rollout, for one update.

The running statistics remember the wide swings of a run's start. A policy that has learned to hold a system steady
sees far smaller states and rewards, for which Adam's steps are too coarse. So the networks are rewritten in the
rollout's own units for the update, and back again after it. That changes the steps, and not what the networks compute.
"""

import jax.numpy as jnp
from jaxtyping import Array, ScalarLike

from upswing.algorithms.algorithm import Algorithm
from upswing.learning.stages import Context, Proceed
from upswing.networks.agent import scale_values
from upswing.networks.focus import focus, unfocus

# The limit keeps a rollout in which next to nothing varies from blowing up its noise.
_FINEST_REWARD = 1 / 30


def with_focus(state: None, context: Context, proceed: Proceed) -> tuple[None, Context]:
    """Runs the update on the focused agent, and changes the result back to the running units."""
    rollout = context.rollout
    focused = focus(context.agent, rollout.observation, rollout.valid_rows, context.algorithm.weigh_features)
    context = proceed(context._replace(agent=scale_values(focused, 1 / context.reward_unit)))
    return None, context._replace(agent=scale_values(unfocus(context.agent), context.reward_unit))


def reward_unit(algorithm: Algorithm, local_scale: ScalarLike, running_scale: ScalarLike) -> Array:
    """An update's reward scale, as a fraction of the running one."""
    # A novelty bonus is not scaled with the rewards, so values that include it cannot change their unit.
    if not algorithm.focuses_on_rollout or algorithm.novelty_weight is not None:
        return jnp.float32(1)
    return jnp.clip(jnp.divide(local_scale, running_scale), _FINEST_REWARD, 1)
