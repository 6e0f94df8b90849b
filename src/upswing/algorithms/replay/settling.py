"""Replay's form of focus, for a policy that has learned to hold a system steady. It is upswing's own addition.

The costs of such a run's start can be thousands of times the present ones. Even a few of those steps then make up most
of the critic's squared error, and they set the running statistics. So the buffer drops them, and from then on each
update is standardised over the samples that it replays.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Scalar

from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.replay.buffer import ReplayBuffer
from upswing.core.rollout import Rollout
from upswing.maths.statistics import weighted_variance
from upswing.networks.agent import Agent
from upswing.networks.layers import Dense

# A task whose episodes all start badly, as a swing-up's do, needs its early steps. It stays under the first ratio.
_FIRST_RATIO, _LATER_RATIO = 5, 2
_DROPPED_ROLLOUTS = 4
_LEAST_KEPT = 1 / 4
# One draw may miss a rare failure, and the critic's values must not be shrunk for that.
_FASTEST_FALL = 0.8
_FINEST_UNIT = 1e-4
# With a quarter of this, the critic can be too slow to fit values that it could explain.
_LARGEST_OUTPUT_WEIGHTS = 0.4


def drop_poor_start(buffer: ReplayBuffer, rollout: Rollout, is_focused: Bool[Array, ""]) -> ReplayBuffer:
    """The buffer without a few of its oldest rollouts, if its oldest tenth is far costlier than its newer half.

    Rewards are judged with `rollout`'s penalties on any constraints' costs.
    """
    rows, age = buffer.rows(rollout)
    fewer, half = buffer.held - _DROPPED_ROLLOUTS * len(rollout.reward), buffer.held // 2
    is_old = rows.valid & (age >= jnp.minimum(0.9 * buffer.held, fewer))
    is_new = rows.valid & (age < half)
    new_size = jnp.sqrt(jnp.mean(jnp.square(rows.reward), where=is_new))
    # Failures that end episodes are no reason to drop, since they teach the critic what to avoid.
    old_cost = -jnp.mean(rows.reward, where=is_old & ~rows.terminated)
    is_poor = old_cost > jnp.where(is_focused, _LATER_RATIO, _FIRST_RATIO) * new_size
    old_best, new_best = (jnp.max(rows.reward, where=own, initial=-jnp.inf) for own in (is_old, is_new))
    holds_lost_success = old_best > new_best + new_size
    # Without a whole episode, the newer half could be just the quiet part of one.
    is_enough = (buffer.episodes_begun(half) >= 2) & (fewer >= _LEAST_KEPT * buffer.seen)
    return replace(buffer, held=jnp.where(is_poor & is_enough & ~holds_lost_success, fewer, buffer.held))


def next_unit(unit: Scalar, replayed: Batch, dropped: Bool[Array, ""]) -> Scalar:
    """From the first drop on, the deviation of the replayed returns in the running scale, unless that reaches 1."""
    wanted = unit * jnp.maximum(jnp.sqrt(weighted_variance(replayed.target, replayed.weight)), _FASTEST_FALL)
    return jnp.where(dropped | (unit < 1), jnp.clip(wanted, _FINEST_UNIT, 1), 1)


def in_unit(rollout: Rollout, unit: Scalar) -> Rollout:
    assert rollout.reward_scale is not None
    prices = rollout.cost_prices and rollout.cost_prices._replace(weights=rollout.cost_prices.weights / unit)
    # With the branch, an update that is not focused is rounded exactly as with no focus at all.
    reward = jax.lax.cond(unit < 1, lambda: rollout.reward / unit, lambda: rollout.reward)
    return rollout._replace(reward=reward, reward_scale=rollout.reward_scale * unit, cost_prices=prices)


def fit_value_level(agent: Agent, replayed: Batch, is_focused: Bool[Array, ""]) -> Agent:
    """Shift the critic's values so that its mean error is 0.

    In a small unit their level can be thousands from where it is going. Adam would spend the whole network on that.
    """

    def mean_error() -> Scalar:
        return replayed.mean(replayed.target - agent.prediction(replayed.inputs, replayed.action))

    return _with_values(agent, 1, jax.lax.cond(is_focused, mean_error, lambda: jnp.float32(0)))


def keep_output_small(agent: Agent, replayed: Batch, is_focused: Bool[Array, ""]) -> Agent:
    """Shrink the critic's values towards the mean return, if its output weights are too large for the present unit.

    Weights that were fitted to the start's costs magnify the noise of each step, and Adam is slow to undo them.
    """
    largest = _LARGEST_OUTPUT_WEIGHTS * jax.lax.rsqrt(jnp.mean(jnp.square(agent.critic.output.weight)) + 1e-20)
    kept = jnp.where(is_focused, jnp.minimum(largest, 1), 1)
    return _with_values(agent, kept, (1 - kept) * replayed.mean(replayed.target))


def _with_values(agent: Agent, factor: Scalar | float, shift: Scalar) -> Agent:
    """The agent whose latest critic gives `factor`·Q + `shift`. Any critic has Q's level in its first output."""
    output = agent.critic.output
    output = Dense(factor * output.weight, jnp.multiply(factor, output.bias).at[0].add(shift))
    return replace(agent, critic=replace(agent.critic, output=output))
