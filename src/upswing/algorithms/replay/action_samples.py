"""Several actions in each state, for a surrogate that averages over all of them and not only the one taken."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from upswing.algorithms.parts.batch import Batch
from upswing.maths.distributions import Joint, RawAction
from upswing.maths.statistics import standardise
from upswing.maths.surrogates import probability_ratio
from upswing.networks.agent import Agent, Inputs
from upswing.networks.critics import ExactQCritic

PerAction = Float[Array, "k n"]
_SPREAD_FLOOR = 0.1


def draw_actions(agent: Agent, batch: Batch, count: int, key: PRNGKeyArray) -> list[RawAction] | None:
    """Sample `count` actions of the old policy in each state. None where all the actions can be listed."""
    if isinstance(agent.critic, ExactQCritic):
        return None
    noise = agent.policy.noise(key, (count, len(batch.weight)), antithetic=True)
    # A list, because shuffling one array of three axes takes several times as long.
    return [batch.old.sample(tuple(part[index] for part in noise)) for index in range(count)]


class ActionSamples(NamedTuple):
    """k actions in each of a batch's n states: sampled ones, or with no `actions` every option of a Discrete space."""

    inputs: Inputs
    old: Joint
    weight: Float[Array, " n"]
    actions: RawAction | None
    probability: PerAction
    """Each action's weight in a mean over the old policy."""
    luck: None = None
    """The critic values these actions, so the env's randomness has no part in their advantages."""

    @classmethod
    def of(cls, batch: Batch, drawn: list[RawAction] | None) -> "ActionSamples":
        if drawn is None:
            return cls(batch.inputs, batch.old, batch.weight, None, jnp.exp(_log_probs(batch.old, None)))
        actions, count = tuple(map(jnp.stack, zip(*drawn, strict=True))), len(drawn)
        return cls(batch.inputs, batch.old, batch.weight, actions, jnp.full((count, len(batch.weight)), 1 / count))

    def mean(self, values: PerAction) -> Scalar:
        return jnp.sum(values * self.probability * self.weight)

    def ratio(self, new: Joint) -> PerAction:
        return probability_ratio(_log_probs(new, self.actions), _log_probs(self.old, self.actions))

    def values(self, agent: Agent) -> tuple[PerAction, Float[Array, " n"]]:
        """Q(s, aᵢ) and V̂(s), up to a constant per state. A gradient would pay the critic to agree with the actor."""
        values = jax.lax.stop_gradient(agent.action_values(self.inputs, self.actions))
        # Measuring from one of them makes equal values exactly 0, where their rounded mean would not.
        values -= values[0]
        return values, jnp.sum(self.probability * values, axis=0)

    def standardise(self, values: PerAction) -> PerAction:
        """Each state is scaled by its own spread first, or the few with much at stake would decide the whole update."""
        spread = jnp.sqrt(jnp.sum(self.probability * jnp.square(values), axis=0))
        spread += _SPREAD_FLOOR * jnp.sum(self.weight * spread)
        return standardise(values / jnp.where(spread > 0, spread, 1), self.probability * self.weight)


def _log_probs(distribution: Joint, actions: RawAction | None) -> PerAction:
    return distribution.parts[0].log_probs[:, 0].T if actions is None else distribution.log_prob(actions)
