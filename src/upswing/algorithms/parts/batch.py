"""The batch: a rollout flattened into training samples, with their returns and advantages."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Scalar

from upswing.core.rollout import Rollout
from upswing.maths.distributions import Joint, RawAction
from upswing.maths.returns import lambda_returns, monte_carlo_returns
from upswing.maths.statistics import mean_weights, standardise, weighted_mean
from upswing.maths.surrogates import probability_ratio
from upswing.networks.agent import Agent, Inputs
from upswing.networks.recurrent import Sequences
from upswing.settings.algorithms import AlgorithmSettings


class Batch(NamedTuple):
    """n training samples. Everything in it is computed before the update begins, and stays fixed."""

    inputs: Inputs
    action: RawAction
    old: Joint
    """The distribution of the policy that collected the samples."""
    old_log_prob: Float[Array, " n"]
    target: Float[Array, " n"]
    """The return G, which is the λ-return unless `returns` is monte-carlo."""
    value: Float[Array, " n"]
    """The baseline: V(s), or for a Q critic V̂(s), the mean of Q over the old policy's actions."""
    probes: Array | None
    """The actions, or their probabilities, over which that mean is taken. None for a V critic."""
    weight: Float[Array, " n"]
    """Each sample's weight in a mean. Padding has 0, and the rest have equal weights that sum to 1."""
    advantage: Float[Array, " n"]
    """G − V(s), which for the λ-return is GAE. It is standardised over the rollout if `normalise_advantages` is on.

    The two Penalty PPOs do not read it, since they form their advantages inside the loss.
    """
    extra: PyTree = None
    """An algorithm's own arrays, with one row per sample. They are shuffled along with the rest."""
    luck: Float[Array, " n"] | None = None
    """In a run that improves a controller, the part of G − V(s) that the env's randomness explains. See `_luck`."""

    def mean(self, values: Float[Array, " n"]) -> Scalar:
        """The mean over the samples, leaving out padding."""
        return weighted_mean(values, self.weight)

    def standardise(self, values: Float[Array, " n"]) -> Float[Array, " n"]:
        return standardise(values, self.weight)

    def ratio(self, new: Joint) -> Float[Array, " n"]:
        """π_new(a|s) / π_old(a|s)."""
        return probability_ratio(new.log_prob(self.action), self.old_log_prob)

    def with_extra(self, **arrays: PyTree) -> "Batch":
        """The batch with more entries in the dict `extra`, which keeps those of a parent class."""
        return self._replace(extra={**(self.extra or {}), **arrays})

    def read_by(self, agent: Agent) -> "Batch":
        """The batch with this agent's hidden layers cached, so that loss terms share one pass through each network.

        The result is wrong for an agent with other weights.
        """
        return self._replace(inputs=agent.cache_hidden(self.inputs))

    @property
    def sequence_length(self) -> int:
        """How many consecutive rows must stay together, for a recurrent policy."""
        return self.inputs.sequences.length if self.inputs.sequences else 1

    def first_half(self) -> "Batch":
        """The first half of the samples. It drops the cache of `read_by`, which would still cost a pass over all."""
        rows = self.sequence_length * -(-len(self.weight) // self.sequence_length // 2)
        uncached = self._replace(inputs=self.inputs._replace(hidden=None, critic_hidden=None))
        half = jax.tree.map(lambda array: array[:rows], uncached)
        return half._replace(weight=mean_weights(half.weight))


def make_batch(algorithm: AlgorithmSettings, agent: Agent, rollout: Rollout, key: PRNGKeyArray) -> Batch:
    """Compute a rollout's returns and advantages, and flatten it into samples.

    A replayed rollout has no distribution, and the present policy then counts as the old one.
    """
    key, final_key = jax.random.split(key)
    target = _returns(algorithm, agent, rollout, final_key)
    arrays = rollout.observation, rollout.action, rollout.distribution, target
    observation, action, old, target = to_rows(agent, arrays)
    inputs = agent.inputs(observation)._replace(sequences=_sequences(agent, rollout))
    old = agent.distribution(inputs) if old is None else old
    probes, weight = agent.probes(old, key), row_weights(agent, rollout)
    value = agent.state_value(inputs, probes)
    batch = Batch(inputs, action, old, old.log_prob(action), target, value, probes, weight, advantage=target - value)
    if agent.policy.correction and rollout.distribution is not None:
        batch = batch._replace(luck=_luck(agent, rollout, batch))
    return batch._replace(advantage=compute_advantage(algorithm, batch, target, value))


def to_rows(agent: Agent, arrays: PyTree, padding: str = "edge") -> PyTree:
    """Flatten a rollout's [time, lane] arrays into rows, in the order of its batch.

    For a recurrent policy the rows come in sequences of `memory_span` steps of one lane, and the last is padded.
    """

    def flatten(array: Array) -> Array:
        if agent.policy.actor.memory:
            length = min(agent.memory_span, len(array))
            array = jnp.pad(array, [(0, -len(array) % length)] + [(0, 0)] * (array.ndim - 1), padding)
            return array.reshape(-1, length, *array.shape[1:]).swapaxes(1, 2).reshape(-1, *array.shape[2:])
        return array.reshape(-1, *array.shape[2:])

    return jax.tree.map(flatten, arrays)


def row_weights(agent: Agent, rollout: Rollout) -> Float[Array, " n"]:
    """The `weight` of the rollout's batch."""
    return mean_weights(to_rows(agent, rollout.valid, padding="constant"))


def _returns(
    algorithm: AlgorithmSettings, agent: Agent, rollout: Rollout, key: PRNGKeyArray
) -> Float[Array, "time lane"]:
    if algorithm.returns == "monte-carlo":
        return monte_carlo_returns(rollout.reward, rollout.done, algorithm.gamma)
    final = agent.inputs(rollout.final_observation)
    next_value = agent.state_value(final, agent.probes(agent.distribution(final), key)).reshape(rollout.reward.shape)
    return lambda_returns(
        rollout.reward, next_value, rollout.terminated, rollout.truncated, algorithm.gamma, algorithm.gae_lambda
    )


def _luck(agent: Agent, rollout: Rollout, batch: Batch) -> Float[Array, " n"]:
    """A control variate: the advantage of each sample's twin, times its regression coefficient.

    Lanes 2i and 2i + 1 are twins, whose envs have one seed. They meet the same disturbances with independent
    exploration noise, so a twin's advantage says nothing of a sample's own action, and subtracting it adds no bias.
    Where twins have drifted apart, the coefficient is near 0.
    """
    steps, lanes = rollout.reward.shape
    twin_lane = jnp.minimum(jnp.arange(lanes) ^ 1, lanes - 1)
    offset = jnp.broadcast_to(twin_lane - jnp.arange(lanes), (steps, lanes))
    offset = to_rows(agent, offset) * batch.sequence_length
    twin, own = jnp.arange(len(offset)) + offset, batch.advantage - batch.mean(batch.advantage)
    theirs = jnp.where((offset != 0) & (batch.weight[twin] > 0), own[twin], 0)
    return theirs * jnp.clip(batch.mean(own * theirs) / jnp.maximum(batch.mean(jnp.square(theirs)), 1e-30), 0, 1)


def _sequences(agent: Agent, rollout: Rollout) -> Sequences | None:
    if not agent.policy.actor.memory:
        return None
    steps = len(rollout.valid)
    length = min(agent.memory_span, steps)
    follows = jnp.roll(rollout.valid & ~rollout.done, 1, axis=0) & (jnp.arange(steps) % length > 0)[:, None]
    return Sequences(to_rows(agent, follows), length)


class Samples(Protocol):
    """The state-action pairs that a surrogate is averaged over: a `Batch`, or replay's `ActionSamples`."""

    @property
    def inputs(self) -> Inputs: ...
    @property
    def old(self) -> Joint: ...
    @property
    def weight(self) -> Array: ...
    @property
    def luck(self) -> Array | None: ...
    def mean(self, values: Array) -> Scalar: ...
    def standardise(self, values: Array) -> Array: ...
    def ratio(self, new: Joint) -> Array: ...


def compute_advantage(algorithm: AlgorithmSettings, samples: Samples, action_value: Array, baseline: Array) -> Array:
    """A = Q − V, standardised over the samples if `normalise_advantages` is on.

    `action_value` estimates Q(s, a), by a return or by a critic, and `baseline` estimates V(s). Every algorithm forms
    its advantage here, so whatever changes it reaches them all.
    """
    advantage = action_value - baseline if samples.luck is None else action_value - baseline - samples.luck
    return samples.standardise(advantage) if algorithm.normalise_advantages else advantage
