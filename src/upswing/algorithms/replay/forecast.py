"""The critic's auxiliary task: to forecast a step's outcome, which shows an action's effects better than a return."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar, ScalarLike

from upswing.algorithms.parts.batch import Batch, row_weights, to_rows
from upswing.core.rollout import Rollout
from upswing.maths.statistics import Rows, standardise, weighted_mean, weighted_variance
from upswing.networks.agent import Agent
from upswing.networks.encoder import KNEE, side_by_side

Outcomes = Float[Array, "n outcome"]

_ROUNDING = 1e-5


def outcomes_of(agent: Agent, rollout: Rollout) -> Outcomes | None:
    """Each step's reward and change in the features, standardised. None for a critic that makes no forecast."""
    if getattr(agent.critic, "forecaster", None) is None:
        return None
    rows = to_rows(agent, (rollout.reward, rollout.observation, rollout.final_observation))
    before, after = (agent.policy.encoder(view) for view in rows[1:])
    weight = row_weights(agent, rollout)
    changes = None if before is None or after is None else jax.vmap(_change, (1, 1, None), 1)(before, after, weight)
    return jax.vmap(standardise, (1, None), 1)(side_by_side(rows[0][:, None], changes), weight)


def _change(before: Rows, after: Rows, weight: Rows) -> Rows:
    """0 for a feature such as a clock, whose change varies by rounding alone. Standardised, that would be noise."""
    # A jump to or from a far outlier cannot be forecast, and would drown every other change.
    change = jnp.where(jnp.maximum(jnp.abs(before), jnp.abs(after)) > 2 * KNEE, 0, after - before)
    size = weighted_mean(jnp.square(jnp.where(weight > 0, before, 0)), weight)
    return jnp.where(weighted_variance(change, weight) > _ROUNDING**2 * size, change, 0)


def error_with_forecast(agent: Agent, batch: Batch, outcomes: Outcomes, weight: ScalarLike) -> Scalar:
    """The critic's squared error, plus the forecast's in units of it, so that `weight` suits any reward."""
    value, forecast = agent.forecast(batch.inputs, batch.action)
    assert forecast is not None
    error = batch.mean(jnp.square(batch.target - value))
    return error + weight * jax.lax.stop_gradient(error) * batch.mean(jnp.mean(jnp.square(outcomes - forecast), axis=1))
