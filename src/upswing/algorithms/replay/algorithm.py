"""Penalty PPO with replay: the critic learns from old samples, and the actor from actions that it never took."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree, Scalar

from upswing.algorithms.algorithm import Metrics
from upswing.algorithms.first_order import FirstOrder, FirstOrderState
from upswing.algorithms.parts.batch import Batch, compute_advantage, make_batch
from upswing.algorithms.parts.penalty import PenalisedObjective
from upswing.algorithms.parts.phase import Phase
from upswing.algorithms.parts.proximal import surrogate_loss
from upswing.algorithms.parts.terms import critic_loss
from upswing.algorithms.replay.action_samples import ActionSamples, draw_actions
from upswing.algorithms.replay.buffer import ReplayBuffer
from upswing.algorithms.replay.forecast import error_with_forecast, outcomes_of
from upswing.core.rollout import Rollout
from upswing.core.stored import stored
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import ReplaySettings

_SEQUENCE_LENGTH = 16


@stored("descent", "buffer")
class ReplayState(NamedTuple):
    descent: FirstOrderState
    buffer: ReplayBuffer


@dataclass(frozen=True)
class PenaltyPPOReplay(ReplaySettings, FirstOrder):
    @property
    def critic_design(self) -> CriticDesign:
        forecasts = self.forecast_weight is not None
        return CriticDesign(True, self.value_samples, self.shared_trunk, self.critic_sizes, forecasts)

    @property
    def objective(self) -> PenalisedObjective:
        return PenalisedObjective(self, self.actor_term, self.critic_error)

    def prepare(self, agent: Agent, rollout: Rollout, key: PRNGKeyArray) -> Batch:
        batch_key, action_key = jax.random.split(key)
        batch = make_batch(self, agent, rollout, batch_key)
        actions = draw_actions(agent, batch, self.actor_samples, action_key)
        return batch.with_extra(sampled_actions=actions, outcomes=outcomes_of(agent, rollout))

    def actor_term(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """The surrogate over several actions in each state, plus a pull on a mean that lies far past a bound."""
        batch = batch.first_half().read_by(agent)
        samples = ActionSamples.of(batch, batch.extra["sampled_actions"])
        loss, metrics = surrogate_loss(self, agent, samples, compute_advantage(self, samples, *samples.values(agent)))
        # All the samples of such a mean are clipped to one action, so the surrogate gives it no gradient.
        return loss + batch.mean(agent.policy.overshoot(agent.distribution(batch.inputs))), metrics

    def critic_error(self, agent: Agent, batch: Batch) -> Scalar:
        if self.forecast_weight is None or batch.extra["outcomes"] is None:
            return critic_loss(agent, batch)
        return error_with_forecast(agent, batch, batch.extra["outcomes"], self.forecast_weight)

    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        return self.objective.loss(agent, batch)

    def phases(self) -> dict[str, Phase]:
        return self.objective.phases(self.loss)

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        return self.objective.adapt(agent, batch, metrics, key)

    def init(self, agent: Agent, example: Rollout) -> ReplayState:
        return ReplayState(super().init(agent, example), ReplayBuffer.empty(example, self.buffer_size))

    def update(
        self, agent: Agent, state: PyTree, rollout: Rollout, key: PRNGKeyArray
    ) -> tuple[Agent, ReplayState, Metrics]:
        draw_key, replayed_key, fresh_key, *keys = jax.random.split(key, 5)
        buffer = state.buffer.add(rollout, self.novelty_weight)
        count = -(-rollout.reward.size * self.update_ratio // _SEQUENCE_LENGTH)
        units = rollout.reward_scale, self.novelty_weight, rollout.usual_reward
        drawn = buffer.draw(draw_key, _SEQUENCE_LENGTH, count, self.recency, *units)
        replayed, fresh = self.prepare(agent, drawn, replayed_key), self.prepare(agent, rollout, fresh_key)
        warmed_up = buffer.has_seen(self.reuse.warm_up)
        critic_rate = self.learning_rate if self.critic_learning_rate is None else self.critic_learning_rate
        now = self.with_floats({"learning_rate": warmed_up * self.learning_rate, "critic_learning_rate": critic_rate})
        agent, descent, metrics = now.fit(agent, state.descent, replayed, fresh, keys)
        # No rule adapts during the warm-up, when it would mistake the still actor for one that is held back too hard.
        adapted = jax.tree.map(lambda new, old: jnp.where(warmed_up, new, old), descent.adapted, state.descent.adapted)
        return agent, ReplayState(descent._replace(adapted=adapted), buffer), metrics
