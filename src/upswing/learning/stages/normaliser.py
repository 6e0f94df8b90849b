"""The stage that adds a rollout's observations to the normaliser. Its statistics live in the agent's encoders."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from upswing.core.spaces import Arrays
from upswing.core.stored import stored
from upswing.learning.outliers import worst_readings
from upswing.learning.stages import Context, Proceed
from upswing.networks.agent import Agent, can_rewrite_inputs, rewrite_inputs
from upswing.networks.encoder import Encoder


@stored()
class KeepOutputs(NamedTuple):
    """The stage's state for a policy that starts out trained, and that new statistics must therefore not change."""


def update_normaliser(
    state: KeepOutputs | None, context: Context, proceed: Proceed
) -> tuple[KeepOutputs | None, Context]:
    """The new statistics take effect only after the update, so that the first minibatch's probability ratio is 1."""
    agent, rollout = context.agent, context.rollout
    worst = (*context.worst_values, *worst_readings(agent, rollout))
    weigh = context.algorithm.weigh_features
    observed = [encoder.observe(rollout.observation, rollout.valid, weigh) for encoder in agent.encoders]
    # The first rollout is the exception. A policy whose output layer is still zero acts the same under any
    # statistics, so they can be fitted at once.
    is_untrained = ~jnp.any(agent.policy.actor.output.weight)
    during = [
        jax.tree.map(functools.partial(jnp.where, is_untrained & (old.moments.seen == 0)), new, old)
        for old, new in zip(agent.encoders, observed, strict=True)
    ]
    context = proceed(context._replace(agent=agent.with_encoders(*during), worst_values=worst))
    if context.relevance is not None:
        observed[0] = dataclasses.replace(observed[0], relevance=context.relevance)
    if state is not None:
        agent = keep_outputs(context.agent, observed[0])
        return state, context._replace(agent=agent.with_encoders(agent.policy.encoder, *observed[1:]))
    agent = zero_new_inputs(context.agent, observed[0])
    if context.algorithm.focuses_on_rollout:
        agent = keep_mean_output(agent, observed[0], rollout.observation, rollout.valid_rows)
    return None, context._replace(agent=agent.with_encoders(*observed))


def keep_outputs(agent: Agent, moved: Encoder) -> Agent:
    """The agent on the normaliser `moved`, with the same outputs as before wherever no feature is compressed.

    A network that cannot be rewritten keeps the statistics of each feature that has varied.
    """
    before = agent.policy.encoder
    if not (moved.normalise and before.relevance.size):
        return agent.with_encoders(moved)
    if not can_rewrite_inputs(agent):
        keep = functools.partial(jnp.where, before.moments.variance > 0)
        moved = eqx.tree_at(_scaling, moved, tuple(map(keep, _scaling(before), _scaling(moved))))
        return zero_new_inputs(agent, moved).with_encoders(moved)
    one_hot = 0, moved.size - before.relevance.size
    centre = jnp.pad((moved.moments.mean - before.moments.mean) * before.scale, one_hot)
    spread = jnp.pad(before.scale / jnp.where(moved.scale > 0, moved.scale, 1), one_hot, constant_values=1)
    return rewrite_inputs(agent, moved, centre, spread)


def _scaling(encoder: Encoder) -> tuple[Array, ...]:
    return encoder.moments.mean, encoder.moments.variance, encoder.absolute_deviation, encoder.relevance


def keep_mean_output(agent: Agent, moved: Encoder, observation: Arrays, valid: Float[Array, " n"]) -> Agent:
    """The agent on the normaliser `moved`, with the same outputs as before at the mean of these observations.

    The running mean drifts for the whole run, and would otherwise drag a learned set point along with it.
    """
    before, after = agent.policy.encoder(observation), moved(observation)
    if before is None or after is None or not can_rewrite_inputs(agent):
        return agent
    shift = valid @ (before - after) / jnp.maximum(valid.sum(), 1)
    return rewrite_inputs(agent, moved, shift, jnp.ones_like(shift))


def zero_new_inputs(agent: Agent, moved: Encoder) -> Agent:
    """The agent with zero weights on each feature that has just varied for the first time.

    Those weights were never trained, and would otherwise change the policy at once, however small the variation.
    """
    before = agent.policy.encoder
    if not (before.normalise and before.moments.mean.size):
        return agent
    is_new = (before.moments.seen > 0) & (before.moments.variance == 0) & (moved.moments.variance > 0)
    return eqx.tree_at(lambda own: own.feature_readers, agent, replace_fn=lambda body: body.ignoring(is_new))
