"""Making an update in the units of its own rollout.

The running statistics remember a run's clumsy start. A policy that has learned to hold a system steady sees states and
rewards many times smaller than that, and Adam's steps are then too coarse for them. So for the length of an update
the same networks are written in finer units. That changes the steps, and not what the networks compute.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from upswing.core.spaces import Arrays
from upswing.maths.statistics import Moments
from upswing.networks.agent import Agent
from upswing.networks.encoder import Encoder, side_by_side
from upswing.networks.layers import MLP, Dense

Features = Float[Array, " size"]

# The limits keep a rollout in which next to nothing varies from blowing up its noise.
_FINEST_FEATURE, _FINEST_REWARD = 1 / 10, 1 / 30


def reward_unit(local_scale: ScalarLike, running_scale: ScalarLike) -> Array:
    """An update's unit of reward, as a fraction of the running one."""
    return jnp.clip(jnp.divide(local_scale, running_scale), _FINEST_REWARD, 1)


def scale_values(agent: Agent, factor: ScalarLike) -> Agent:
    """The agent whose critic gives `factor` times this one's values."""
    return eqx.tree_at(lambda a: a.critic.output, agent, jax.tree.map(lambda w: w * factor, agent.critic.output))


def focus(agent: Agent, observation: Arrays, weight: Float[Array, " n"]) -> Agent:
    """The same agent, on features that are standardised over these observations. A user's network is left alone."""
    encoder, body = agent.policy.encoder, agent.policy.actor.body
    boxes = encoder.moments.mean.size
    if not (encoder.normalise and boxes and isinstance(body, MLP) and body.layers):
        return agent
    features, one_hot = side_by_side(encoder(observation)), (0, encoder.size - boxes)
    local = Moments.empty(boxes).merge(features[:, :boxes], weight)
    centre = jnp.pad(local.mean, one_hot)
    spread = jnp.pad(jnp.clip(jnp.sqrt(local.variance), _FINEST_FEATURE, 1), one_hot, constant_values=1)
    return _substitute(agent, dataclasses.replace(encoder, focus=(centre, spread)), centre, spread)


def unfocus(agent: Agent) -> Agent:
    if agent.policy.encoder.focus is None:
        return agent
    centre, spread = agent.policy.encoder.focus
    return _substitute(agent, dataclasses.replace(agent.policy.encoder, focus=None), -centre / spread, 1 / spread)


def carry_over(agent: Agent, moved: Encoder, observation: Arrays, weight: Float[Array, " n"]) -> Agent:
    """The agent on a normaliser that has moved, with the same outputs at the mean of these observations.

    The running mean drifts for the whole run, and would otherwise drag a learned set point along with it.
    """
    encoder, body = agent.policy.encoder, agent.policy.actor.body
    before, after = encoder(observation), moved(observation)
    if before is None or after is None or not (encoder.normalise and isinstance(body, MLP) and body.layers):
        return agent
    shift = weight @ (before - after) / jnp.maximum(weight.sum(), 1)
    return _substitute(agent, moved, shift, jnp.ones_like(shift))


def silence_new_inputs(agent: Agent, moved: Encoder) -> Agent:
    """The agent with zero weights on each feature that has just varied for the first time.

    Those weights were never trained, and would otherwise change the policy at once, however small the variation.
    """
    before = agent.policy.encoder
    if not (before.normalise and before.moments.mean.size):
        return agent
    is_new = (before.moments.seen > 0) & (before.moments.variance == 0) & (moved.moments.variance > 0)
    bodies = [lambda own: own.policy.actor.body, *([] if agent.shared_trunk else [lambda own: own.critic.body])]
    for where in bodies:
        agent = eqx.tree_at(where, agent, where(agent).ignoring(is_new))
    return agent


def _substitute(agent: Agent, encoder: Encoder, centre: Features, spread: Features) -> Agent:
    """Rewrite the layers that read the features x, so that they read y, where x = centre + spread·y."""

    def readers(agent: Agent) -> list[Dense]:
        bodies = [agent.policy.actor.body, *([] if agent.shared_trunk else [agent.critic.body])]
        return [body.layers[0] for body in bodies if isinstance(body, MLP)]

    def rewrite(layer: Dense) -> Dense:
        # More may come after the features: images and, for a critic, its own keys and the action.
        read, rest = layer.weight[: len(centre)], layer.weight[len(centre) :]
        return Dense(jnp.concatenate([read * spread[:, None], rest]), layer.bias + centre @ read)

    agent = eqx.tree_at(readers, agent, replace_fn=rewrite)
    return dataclasses.replace(agent, policy=dataclasses.replace(agent.policy, encoder=encoder))
