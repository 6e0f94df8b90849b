"""The stages that clip and scale rewards."""

from typing import NamedTuple

import jax.numpy as jnp

from upswing.algorithms.algorithm import Algorithm
from upswing.core.stored import stored
from upswing.learning.outliers import worst_reward
from upswing.learning.stages.focus import reward_unit
from upswing.learning.stages.stage import Context, Proceed, Stage
from upswing.maths.returns import RewardScaler
from upswing.maths.reward_limit import HEADROOM, RewardLimit, cut_rewards
from upswing.networks.agent import Agent
from upswing.networks.layers import Builder
from upswing.networks.rewrite import scale_values


class ClipRewards(Stage[None]):
    """Replaces each reward by its sign."""

    name = "clip"

    def applies(self, algorithm: Algorithm) -> bool:
        return algorithm.clip_rewards

    def run(self, state: None, context: Context, proceed: Proceed) -> tuple[None, Context]:
        rollout = context.rollout
        return None, proceed(context._replace(rollout=rollout._replace(reward=jnp.sign(rollout.reward))))


@stored("limit", "scaler")
class RewardStatistics(NamedTuple):
    limit: RewardLimit
    scaler: RewardScaler


class ScaleRewards(Stage[RewardStatistics]):
    """With `scale_rewards`, cuts lone extreme rewards and divides all by the deviation of the discounted return."""

    name = "rewards"

    def init(self, agent: Agent, lanes: int, builder: Builder) -> RewardStatistics:
        return RewardStatistics(RewardLimit.around(0), RewardScaler.empty(lanes))

    def run(self, state: RewardStatistics, context: Context, proceed: Proceed) -> tuple[RewardStatistics, Context]:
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


class ShrinkValues(Stage[None]):
    """Shrinks the critic's values as the reward scale grows, since replay would take long to unlearn inflated ones.

    A falling scale changes nothing, because the scale that it falls from may have been set by one first reward.
    """

    name = "shrink"

    def applies(self, algorithm: Algorithm) -> bool:
        return algorithm.scale_rewards and algorithm.stored_samples > 0

    def run(self, state: None, context: Context, proceed: Proceed) -> tuple[None, Context]:
        return None, proceed(context._replace(agent=scale_values(context.agent, context.scale_change)))
