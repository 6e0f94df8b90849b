"""The stage that finds the features that are noise, and turns them down. It is upswing's own addition.

Each rollout is new to the critic, and so can test it. Let eᵢ = (xᵢ − x̄ᵢ)·∂V/∂xᵢ be the effect that the critic gives to
feature i, and δ = G − V its error. Regressing δ + eᵢ on eᵢ gives βᵢ = 1 + Σeᵢδ / Σeᵢ², the share of that effect which
the returns bear out. It is near 1 for a real effect, and lower for one that was fitted to noise. G bootstraps from the
critic, and so repeats a false effect for as long as the noise lasts. The slower that noise, the nearer to 1 is its β.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from upswing.algorithms.first_order import FirstOrder
from upswing.algorithms.parts.batch import Batch, make_batch
from upswing.learning.stages import Context, Proceed
from upswing.networks.agent import Agent
from upswing.networks.layers import Builder

Evidence = Float[Array, "2 d"]
"""Σeᵢδ and Σeᵢ² over all the samples so far, each in units of its rollout's mean δ²."""

# With so few features, a network sorts them out by itself.
_FEW_FEATURES = 8
# The relevance lags by this share of the samples so far. A change moves the policy, so a trained one gets slow ones.
_LAG = 1 / 3
# Evidence of this weight for β = 1, which protects a feature that has had little effect, such as a rare one.
_PRIOR = 10.0
# A β of this much counts in full. The least relevance leaves the actor a feature that the critic has no use for.
_BORNE_OUT, _LEAST = 0.9, 0.1


def no_evidence(agent: Agent, lanes: int, builder: Builder) -> np.ndarray | None:
    encoder = agent.policy.encoder
    is_worthwhile = encoder.normalise and encoder.relevance.size > _FEW_FEATURES
    return np.zeros((2, encoder.relevance.size), np.float32) if is_worthwhile else None


def judge_relevance(state: Evidence | None, context: Context, proceed: Proceed) -> tuple[Evidence | None, Context]:
    """Tests the critic before it learns from the rollout. The new relevance takes effect after the update."""
    algorithm, agent, samples = context.algorithm, context.agent, context.rollout.valid_rows.sum()
    if state is None or not algorithm.weigh_features:
        return state, proceed(context)
    # A subclass may give its critic other targets.
    prepare = algorithm.prepare if isinstance(algorithm, FirstOrder) else functools.partial(make_batch, algorithm)
    state += samples * evidence_in(agent, prepare(agent, context.rollout, context.key))
    wanted = jnp.clip((1 + state[0] / (state[1] + _PRIOR)) / _BORNE_OUT, _LEAST, 1)
    before, lag = agent.policy.encoder.relevance, _LAG * agent.policy.encoder.moments.seen
    return state, proceed(context)._replace(relevance=before * (wanted / before) ** (samples / (samples + lag + 1)))


def evidence_in(agent: Agent, batch: Batch) -> Evidence:
    """The means of eᵢδ and of eᵢ², over the mean of δ²."""
    features = batch.inputs.features
    assert features is not None
    value, slopes = jax.vjp(lambda x: agent.prediction(batch.inputs._replace(features=x), batch.action), features)
    effects = slopes(jnp.ones_like(value))[0] * (features - batch.weight @ features)
    effects, error = effects[:, : agent.policy.encoder.relevance.size], batch.target - value
    error -= batch.mean(error)
    means = jnp.stack([(batch.weight * error) @ effects, batch.weight @ jnp.square(effects)])
    return means / (batch.mean(jnp.square(error)) + 1e-20)
