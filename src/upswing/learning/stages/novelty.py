"""A bonus for unfamiliar states, by random network distillation (Burda et al. 2019)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, Scalar, ScalarLike

from upswing.algorithms.parts.optimisers import AdamState, adam_state, adam_step
from upswing.core.rollout import Rollout
from upswing.core.stored import stored
from upswing.learning.stages import Context, Proceed
from upswing.maths.returns import RewardScaler
from upswing.maths.statistics import mean_weights, weighted_mean
from upswing.networks.agent import Agent
from upswing.networks.encoder import Encoder, side_by_side
from upswing.networks.layers import MLP, Builder, Dense

_WIDTH, _CODE = 64, 32
_STEPS, _MINIBATCH, _LEARNING_RATE = 16, 128, 1e-3
Network = tuple[MLP, Dense]


@stored("target", "predictor", "optimiser", "scaler")
class Novelty(NamedTuple):
    """A predictor learns to copy a fixed random network, and so errs most on states that it has seldom seen."""

    target: Network
    predictor: Network
    optimiser: AdamState
    scaler: RewardScaler

    @classmethod
    def create(cls, agent: Agent, lanes: int, builder: Builder) -> "Novelty":
        size = agent.policy.feature_size + sum(image.size for image in agent.policy.encoder.image_leaves)
        target, predictor = (
            (builder.normalised_mlp(size, [_WIDTH, _WIDTH]), builder.dense(_WIDTH, _CODE, 1)) for _ in range(2)
        )
        return cls(target, predictor, adam_state(ravel_pytree(predictor)[0]), RewardScaler.empty(lanes))

    def reward(
        self, encoder: Encoder, rollout: Rollout, gamma: ScalarLike, key: PRNGKeyArray
    ) -> tuple["Novelty", Float[Array, "time lane"], Scalar]:
        """The state after learning from the rollout, each step's bonus, and the mean error.

        The bonus is scaled as rewards are. It is centred, or it would pay the agent to put off an episode's end.
        """
        reached, weight = rollout.final_observation, mean_weights(rollout.valid.ravel())
        pixels = (x.reshape(len(weight), -1) for x in encoder.scaled(encoder.images(reached)))
        states = side_by_side(encoder(reached), *pixels)
        code = _apply(self.target, states)
        start, rebuild = ravel_pytree(self.predictor)

        def error(vector: Array, rows: Array | slice) -> Array:
            return jnp.mean(jnp.square(_apply(rebuild(vector), states[rows]) - code[rows]), axis=1)

        def step(state: tuple[Array, AdamState], rows: Array) -> tuple[tuple[Array, AdamState], None]:
            gradient = jax.grad(lambda vector: weighted_mean(error(vector, rows), mean_weights(weight[rows])))(state[0])
            return adam_step(state[0], gradient, state[1], _LEARNING_RATE, 1e-8), None

        errors = error(start, slice(None))
        mean = weighted_mean(errors, weight)
        bonus = jnp.where(rollout.valid, (errors - mean).reshape(rollout.valid.shape), 0)
        scaler, scale = self.scaler.observe(bonus, rollout.done, rollout.valid, gamma)
        rows = jax.random.randint(key, (_STEPS, _MINIBATCH), 0, len(weight))
        (vector, optimiser), _ = jax.lax.scan(step, (start, self.optimiser), rows)
        return Novelty(self.target, rebuild(vector), optimiser, scaler), bonus / scale, mean


def add_novelty_bonus(state: Novelty, context: Context, proceed: Proceed) -> tuple[Novelty, Context]:
    """Adds `novelty_weight` times the bonus to the scaled rewards."""
    algorithm, rollout, key = context.algorithm, context.rollout, jax.random.fold_in(context.key, 2**30)
    assert algorithm.novelty_weight is not None
    state, bonus, error = state.reward(context.agent.policy.encoder, rollout, algorithm.gamma, key)
    rollout = rollout._replace(reward=rollout.reward + algorithm.novelty_weight * bonus, bonus=bonus)
    return state, proceed(context._replace(rollout=rollout, metrics=context.metrics | {"novelty": error}))


def _apply(network: Network, states: Array) -> Array:
    return network[1](network[0](states))
