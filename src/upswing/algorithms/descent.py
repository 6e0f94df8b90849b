"""The shared minibatch loop: epochs of Adam steps on some part of the agent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from upswing.algorithms.base import Algorithm
from upswing.algorithms.batch import Batch
from upswing.maths.adam import AdamState, adam_step
from upswing.maths.shuffle import shuffled_grid
from upswing.maths.statistics import shares
from upswing.networks.agent import Agent

Vector = Float[Array, " p"]
Loss = Callable[[Agent, Batch], Scalar]
Rate = Callable[[Agent, Batch], Array]


@dataclass(frozen=True)
class Part:
    """The parameters that an optimiser moves. As one flat vector, they make Adam a few large operations."""

    where: Callable[[Agent], Any]

    def flatten(self, agent: Agent) -> tuple[Vector, Callable[[Vector], Agent]]:
        """The parameters, and the function that gives the agent with others in their place."""
        trainable, rest = eqx.partition(self.where(agent), eqx.is_inexact_array)
        vector, unravel = ravel_pytree(trainable)
        return vector, lambda vector: eqx.tree_at(self.where, agent, eqx.combine(unravel(vector), rest))

    def start(self, agent: Agent, pausable: bool = False) -> AdamState:
        return AdamState.start(self.flatten(agent)[0].size, pausable)

    def gradient(self, loss: Loss, agent: Agent, batch: Batch) -> Vector:
        def loss_of(part: Any) -> Scalar:
            return loss(eqx.tree_at(self.where, agent, part), batch)

        return ravel_pytree(eqx.filter_grad(loss_of)(self.where(agent)))[0]


ACTOR = Part(lambda agent: agent.policy.actor)
CRITIC = Part(lambda agent: agent.critic)
BOTH = Part(lambda agent: (agent.policy.actor, agent.critic))


def minibatch_count(batch: Batch, largest: int) -> int:
    return -(-len(batch.share) // batch.span // max(largest // batch.span, 1))


def minibatches(batch: Batch, largest: int, key: PRNGKeyArray) -> Batch:
    """The batch shuffled into [count, size]. An uneven batch is spread evenly, with filler to square it."""
    samples, span, count = len(batch.share), batch.span, minibatch_count(batch, largest)
    if count == 1:
        return jax.tree.map(lambda array: array[None], batch)
    runs = shuffled_grid(key, count, -(-samples // span // count))
    grid = (span * runs[..., None] + jnp.arange(span)).reshape(count, -1)
    rows = jnp.where(grid < samples, grid, grid % span)
    shuffled = jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), batch)
    return shuffled._replace(share=shares(jnp.where(grid < samples, shuffled.share, 0)))


def descend(
    algorithm: Algorithm,
    part: Part,
    loss: Loss,
    agent: Agent,
    optimiser: AdamState,
    batch: Batch,
    key: PRNGKeyArray,
    stop: Callable[[Agent], Array] | None = None,
    rate: Rate | None = None,
) -> tuple[Agent, AdamState, Scalar]:
    """Minimise `loss` for the algorithm's `epochs`, or until `stop` is true after one. Also gives the steps taken.

    `rate` gives each parameter's learning rate on a minibatch. Where that is 0, a pausable Adam stands still too.
    """
    start, rebuild = part.flatten(agent)

    def step(state: tuple[Vector, AdamState], minibatch: Batch) -> tuple[tuple[Vector, AdamState], None]:
        vector, optimiser = state
        gradient = part.gradient(loss, rebuild(vector), minibatch)
        limits = algorithm.adam_epsilon, algorithm.max_grad_norm
        rates = algorithm.learning_rate if rate is None else rate(rebuild(vector), minibatch)
        if optimiser.bias.ndim == 1:
            return adam_step(vector, gradient, optimiser, rates, *limits), None
        vector, moved = adam_step(vector, gradient * (rates > 0), optimiser, rates, *limits)
        return (vector, jax.tree.map(lambda new, old: jnp.where(rates > 0, new, old), moved, optimiser)), None

    def epoch(loop: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        done, _, state = loop
        shuffled = minibatches(batch, algorithm.minibatch_size, jax.random.fold_in(key, done))
        state, _ = jax.lax.scan(step, state, shuffled)
        return done + 1, stop(rebuild(state[0])) if stop else jnp.bool(False), state

    epochs, _, (vector, optimiser) = jax.lax.while_loop(
        lambda loop: (loop[0] < algorithm.epochs) & ~loop[1], epoch, (jnp.int32(0), jnp.bool(False), (start, optimiser))
    )
    return rebuild(vector), optimiser, epochs * float(minibatch_count(batch, algorithm.minibatch_size))
