"""Replay's form of focus, for a policy that has learned to hold a system steady. It is upswing's own addition.

The costs of such a run's start can be thousands of times the present ones. Even a few of those steps then make up most
of the critic's squared error, and they set the running statistics. So the buffer drops them, and from then on each
update is standardised over the samples that it replays.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.replay.buffer import ReplayBuffer
from upswing.core.rollout import Rollout
from upswing.core.stored import stored
from upswing.maths.statistics import mean_weights, weighted_variance
from upswing.networks.agent import Agent
from upswing.networks.layers import Dense

# A task whose episodes all start badly, as a swing-up's do, needs its early steps. It stays under the first ratio.
_FIRST_RATIO, _LATER_RATIO = 5, 2
_DROPPED_ROLLOUTS = 4
_LEAST_KEPT = 1 / 4
_SAMPLED_ROWS = 256
_FINEST_UNIT = 1e-4
_LARGEST_OUTPUT_WEIGHTS = 0.1


@stored("reward_unit", "episodes")
class Settling(NamedTuple):
    reward_unit: Scalar
    """The next update's reward scale, as a fraction of the running one. While it is under 1, updates are focused."""
    episodes: Scalar
    """How many have ended in each lane, on average."""

    def after(self, rollout: Rollout, replayed: Batch, dropped: Bool[Array, ""]) -> "Settling":
        """From the first drop on, the unit follows the deviation of the replayed returns, unless that reaches 1."""
        deviation = self.reward_unit * jnp.sqrt(weighted_variance(replayed.target, replayed.weight))
        unit = jnp.where(dropped | (self.reward_unit < 1), jnp.clip(deviation, _FINEST_UNIT, 1), 1)
        ended = jnp.sum(rollout.done & rollout.valid, axis=0, dtype=jnp.float32)
        return Settling(unit, self.episodes + ended.mean())


def drop_poor_start(buffer: ReplayBuffer, settling: Settling) -> ReplayBuffer:
    """The buffer without a few of its oldest rollouts, if its oldest tenth is far costlier than its newer half.

    Only a cost counts, so an early success is never dropped. The newer half must span an episode, or it could be just
    the quiet part of one.
    """
    (old, old_weight), (new, new_weight) = _rewards(buffer, 0.9, 1), _rewards(buffer, 0, 0.5)
    ratio = jnp.where(settling.reward_unit < 1, _LATER_RATIO, _FIRST_RATIO)
    is_poor = -old_weight @ old > ratio * jnp.sqrt(new_weight @ jnp.square(new))
    fewer = buffer.held - _DROPPED_ROLLOUTS * len(buffer.steps.pending.places)
    is_enough = fewer >= buffer.seen * jnp.maximum(_LEAST_KEPT, 2 / jnp.maximum(settling.episodes, 1))
    return replace(buffer, held=jnp.where(is_poor & is_enough, fewer, buffer.held))


def _rewards(buffer: ReplayBuffer, newest: float, oldest: float) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Rewards from evenly between those fractions of the way back, and their weights in a mean.

    A termination has no weight, since a critic that forgot a failure would let the policy repeat it.
    """
    age = buffer.held * jnp.linspace(newest, oldest, _SAMPLED_ROWS, endpoint=False, dtype=jnp.float32)
    rows = buffer.steps.take((buffer.steps.next - 1 - age.astype(jnp.int32)) % buffer.shape[0]).rollout
    counts = rows.valid & ~rows.terminated
    return jnp.where(counts, rows.reward, 0).ravel(), mean_weights(counts.ravel())


def in_unit(rollout: Rollout, unit: Scalar) -> Rollout:
    assert rollout.reward_scale is not None
    costs = None if rollout.cost_weights is None else rollout.cost_weights / unit
    # With the branch, an update that is not focused is rounded exactly as with no focus at all.
    reward = jax.lax.cond(unit < 1, lambda: rollout.reward / unit, lambda: rollout.reward)
    return rollout._replace(reward=reward, reward_scale=rollout.reward_scale * unit, cost_weights=costs)


def keep_output_small(agent: Agent, replayed: Batch, is_focused: Bool[Array, ""]) -> Agent:
    """Shrink the critic's values towards the mean return, if its output weights are too large for the present unit.

    Weights that were fitted to the start's costs magnify the noise of each step, and Adam is slow to undo them.
    """
    output = agent.critic.output
    largest = _LARGEST_OUTPUT_WEIGHTS * jax.lax.rsqrt(jnp.mean(jnp.square(output.weight)) + 1e-20)
    kept = jnp.where(is_focused, jnp.minimum(largest, 1), 1)
    # Every kind of critic has the level of its values in its first output.
    bias = (kept * output.bias).at[0].add((1 - kept) * replayed.mean(replayed.target))
    return replace(agent, critic=replace(agent.critic, output=Dense(kept * output.weight, bias)))
