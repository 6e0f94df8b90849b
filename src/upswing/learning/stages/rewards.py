"""The stages that clip and scale rewards."""

from typing import NamedTuple

import jax.numpy as jnp

from upswing.core.stored import stored
from upswing.learning.outliers import worst_reward
from upswing.learning.stages import Context, Proceed
from upswing.learning.stages.focus import reward_unit
from upswing.maths.outliers import HEADROOM, RewardLimit, cut_rewards
from upswing.maths.returns import RewardScaler
from upswing.networks.agent import Agent, scale_values
from upswing.networks.layers import Builder


def clip_rewards(state: None, context: Context, proceed: Proceed) -> tuple[None, Context]:
    """Replaces each reward by its sign."""
    rollout = context.rollout
    return None, proceed(context._replace(rollout=rollout._replace(reward=jnp.sign(rollout.reward))))


@stored("limit", "scaler")
class RewardStatistics(NamedTuple):
    limit: RewardLimit
    scaler: RewardScaler

    @classmethod
    def create(cls, agent: Agent, lanes: int, builder: Builder) -> "RewardStatistics":
        return cls(RewardLimit.around(0), RewardScaler.empty(lanes))


def scale_rewards(state: RewardStatistics, context: Context, proceed: Proceed) -> tuple[RewardStatistics, Context]:
    """With `scale_rewards`, cuts lone extreme rewards and divides all by the deviation of the discounted return."""
    algorithm, rollout = context.algorithm, context.rollout
    limit = state.limit.observe(rollout.reward, rollout.valid)
    context = context._replace(worst_values=(worst_reward(rollout, limit.usual, algorithm.scale_rewards),))
    if not algorithm.scale_rewards:
        unscaled = context._replace(rollout=rollout._replace(reward_scale=jnp.float32(1)))
        return state._replace(limit=limit), proceed(unscaled)
    reward = cut_rewards(rollout.reward, rollout.terminated, limit.usual, HEADROOM)
    scaler = state.scaler.rescaled(limit.correction_since(state.limit))
    scaler, local_scale = scaler.observe(reward, rollout.done, rollout.valid, algorithm.gamma)
    unit = reward_unit(algorithm, local_scale, scaler.scale)
    scale = scaler.scale * unit
    context = context._replace(
        rollout=rollout._replace(reward=reward / scale, reward_scale=scale, usual_reward=limit.usual),
        metrics=context.metrics | {"reward_scale": scale},
        reward_unit=unit,
        scale_change=scaler.shrinkage_since(state.scaler),
    )
    return RewardStatistics(limit, scaler), proceed(context)


def shrink_values(state: None, context: Context, proceed: Proceed) -> tuple[None, Context]:
    """Shrinks the critic's values as the reward scale grows, since replay would take long to unlearn inflated ones.

    A falling scale changes nothing, because the scale that it falls from may have been set by one first reward.
    """
    return None, proceed(context._replace(agent=scale_values(context.agent, context.scale_change)))
