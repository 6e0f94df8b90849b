"""Several actions in each state, for a surrogate that goes over all of them and not only the one that was taken."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from upswing.algorithms.batch import Batch
from upswing.maths.distributions import Joint, RawAction
from upswing.maths.statistics import standardise
from upswing.maths.surrogates import probability_ratio
from upswing.networks.agent import Agent, Inputs
from upswing.networks.critics import ExactQCritic

PerChoice = Float[Array, "k n"]

_SPREAD_FLOOR = 0.1


def draw_choices(agent: Agent, batch: Batch, count: int, key: PRNGKeyArray) -> list[RawAction] | None:
    """`count` actions of the old policy for each state. None where all the actions can be listed."""
    if isinstance(agent.critic, ExactQCritic):
        return None
    noise = agent.policy.noise(key, (count, len(batch.share)), antithetic=True)
    # A list, because shuffling one array of three axes takes several times as long.
    return [batch.old.sample(tuple(part[index] for part in noise)) for index in range(count)]


class Choices(NamedTuple):
    """A surrogate reads it as it reads a `Batch`. Each action's weight is its part in a mean under the old policy."""

    inputs: Inputs
    old: Joint
    share: Float[Array, " n"]
    actions: RawAction | None
    weight: PerChoice

    @classmethod
    def of(cls, batch: Batch, drawn: list[RawAction] | None) -> "Choices":
        if drawn is None:
            return cls(batch.inputs, batch.old, batch.share, None, jnp.exp(_log_probs(batch.old, None)))
        actions, count = tuple(map(jnp.stack, zip(*drawn, strict=True))), len(drawn)
        return cls(batch.inputs, batch.old, batch.share, actions, jnp.full((count, len(batch.share)), 1 / count))

    def mean(self, values: PerChoice) -> Scalar:
        return jnp.sum(values * self.weight * self.share)

    def ratio(self, new: Joint) -> PerChoice:
        return probability_ratio(_log_probs(new, self.actions), _log_probs(self.old, self.actions))

    def advantage(self, agent: Agent, standardised: bool) -> PerChoice:
        """Q(s, aᵢ) − V̂(s). It has no gradient: the critic would otherwise be paid to agree with the actor."""
        values = jax.lax.stop_gradient(agent.action_values(self.inputs, self.actions))
        # Measuring from one of them makes equal values exactly 0, where their rounded mean would not.
        values -= values[0]
        advantage = values - jnp.sum(self.weight * values, axis=0)
        if not standardised:
            return advantage
        # Without this, the few states in which a fall is at stake would decide the whole update.
        spread = jnp.sqrt(jnp.sum(self.weight * jnp.square(advantage), axis=0))
        spread += _SPREAD_FLOOR * jnp.sum(self.share * spread)
        return standardise(advantage / jnp.where(spread > 0, spread, 1), self.weight * self.share)


def _log_probs(distribution: Joint, actions: RawAction | None) -> PerChoice:
    return distribution.parts[0].log_probs[:, 0].T if actions is None else distribution.log_prob(actions)
