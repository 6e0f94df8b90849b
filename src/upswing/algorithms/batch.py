"""A rollout as a flat batch of training samples, and what is measured on one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from upswing.algorithms.base import Algorithm, Metrics
from upswing.algorithms.rows import as_rows
from upswing.core.rollout import Rollout
from upswing.maths.distributions import Joint, RawAction
from upswing.maths.returns import lambda_returns, monte_carlo_returns
from upswing.maths.statistics import explained_variance, shares, standardise, weighted_mean
from upswing.maths.surrogates import probability_ratio
from upswing.networks.agent import Agent, Inputs


class Batch(NamedTuple):
    """n samples. Everything in it was fixed before the update began."""

    inputs: Inputs
    action: RawAction
    old: Joint
    old_log_prob: Float[Array, " n"]
    target: Float[Array, " n"]
    """The return G."""
    value: Float[Array, " n"]
    """V(s), or V̂(s)."""
    advantage: Float[Array, " n"]
    """G − V(s), standardised over the whole rollout if `normalise_advantages` is on."""
    probes: Any
    share: Float[Array, " n"]
    """A sample's part in a mean: 0 for filler, and equal parts of 1 for the rest."""
    extra: Any = None
    """Free for an algorithm's own per-sample arrays."""

    def mean(self, values: Float[Array, " n"]) -> Scalar:
        """The mean over the real samples."""
        return weighted_mean(values, self.share)

    def read_by(self, agent: Agent) -> "Batch":
        """For this agent only: a batch on which several terms of a loss share one pass through each network."""
        return self._replace(inputs=agent.read(self.inputs))

    @property
    def span(self) -> int:
        """How many consecutive rows must stay together."""
        return self.inputs.runs.span if self.inputs.runs else 1

    def first_half(self) -> "Batch":
        """Without the work of `read_by`, which would otherwise still be done for every row."""
        rows = self.span * -(-len(self.share) // self.span // 2)
        unread = self._replace(inputs=self.inputs._replace(hidden=None, reading=None))
        half = jax.tree.map(lambda array: array[:rows], unread)
        return half._replace(share=shares(half.share))

    def ratio(self, new: Joint) -> Float[Array, " n"]:
        """π_new(a|s) / π_old(a|s)."""
        return probability_ratio(new.log_prob(self.action), self.old_log_prob)


def make_batch(algorithm: Algorithm, agent: Agent, rollout: Rollout, key: PRNGKeyArray) -> Batch:
    """Compute returns and advantages, and merge time and lane into one axis.

    A rollout with no distribution is off-policy: the present policy counts as the old one.
    """
    key, final_key = jax.random.split(key)
    if algorithm.returns == "monte-carlo":
        target = monte_carlo_returns(rollout.reward, rollout.done, algorithm.gamma)
    else:
        final = agent.inputs(rollout.final_observation)
        next_value = agent.state_value(final, agent.probes(agent.distribution(final), final_key))
        target = lambda_returns(
            rollout.reward,
            next_value.reshape(rollout.reward.shape),
            rollout.terminated,
            rollout.truncated,
            algorithm.gamma,
            algorithm.gae_lambda,
        )
    rows = rollout.observation, rollout.action, rollout.distribution, target
    (observation, action, old, target), valid, runs = as_rows(agent, rollout, rows)
    inputs = agent.inputs(observation)._replace(runs=runs)
    old = agent.distribution(inputs) if old is None else old
    probes = agent.probes(old, key)
    value, share = agent.state_value(inputs, probes), shares(valid)
    advantage = standardise(target - value, share) if algorithm.normalise_advantages else target - value
    return Batch(inputs, action, old, old.log_prob(action), target, value, advantage, probes, share)


def critic_loss(agent: Agent, batch: Batch) -> Scalar:
    """E[(G − V(s))²], or E[(G − Q(s, a))²] for a Q critic."""
    return batch.mean(jnp.square(batch.target - agent.prediction(batch.inputs, batch.action)))


def mean_kl(agent: Agent, batch: Batch) -> Scalar:
    return batch.mean(batch.old.kl(agent.distribution(batch.inputs)))


def diagnostics(agent: Agent, batch: Batch) -> Metrics:
    """The metrics that every algorithm logs, for the agent after its update."""
    return {
        "kl": mean_kl(agent, batch),
        "entropy": batch.mean(agent.distribution(batch.inputs).entropy()),
        "explained_variance": explained_variance(batch.value, batch.target, batch.share),
    }
