"""The critic's second task: to forecast what a step does. It shows the action's effects more clearly than a return."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar, ScalarLike

from upswing.algorithms.batch import Batch
from upswing.algorithms.rows import as_rows
from upswing.core.rollout import Rollout
from upswing.maths.statistics import shares, standardise
from upswing.networks.agent import Agent
from upswing.networks.encoder import side_by_side

Outcomes = Float[Array, "n outcome"]


def outcomes_of(agent: Agent, rollout: Rollout) -> Outcomes | None:
    """Each step's reward and change in the features, standardised. None for a critic that makes no forecast."""
    if getattr(agent.critic, "forecaster", None) is None:
        return None
    rows, valid, _ = as_rows(agent, rollout, (rollout.reward, rollout.observation, rollout.final_observation))
    before, after = (agent.policy.encoder(view) for view in rows[1:])
    outcomes = side_by_side(rows[0][:, None], None if before is None or after is None else after - before)
    return jax.vmap(standardise, (1, None), 1)(outcomes, shares(valid))


def error_with_forecast(agent: Agent, batch: Batch, outcomes: Outcomes, weight: ScalarLike) -> Scalar:
    """The critic's squared error, plus the forecast's in units of it, so that `weight` suits any reward."""
    value, forecast = agent.forecast(batch.inputs, batch.action)
    error = batch.mean(jnp.square(batch.target - value))
    return error + weight * jax.lax.stop_gradient(error) * batch.mean(jnp.mean(jnp.square(outcomes - forecast), axis=1))
