"""Penalty PPO with replay: the critic learns from old samples, and the actor from actions that it never took."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Scalar, ScalarLike

from upswing.algorithms.algorithm import Metrics, join_metrics
from upswing.algorithms.first_order import FirstOrderState
from upswing.algorithms.parts.batch import Batch, compute_advantage, make_batch, row_weights, to_rows
from upswing.algorithms.parts.penalty import Penalised
from upswing.algorithms.parts.proximal import surrogate_loss
from upswing.algorithms.parts.terms import critic_loss
from upswing.algorithms.replay.action_samples import ActionSamples, draw_actions
from upswing.algorithms.replay.buffer import ReplayBuffer
from upswing.algorithms.replay.settling import drop_poor_start, fit_value_level, in_unit, keep_output_small, next_unit
from upswing.core.rollout import Rollout
from upswing.core.stored import stored
from upswing.maths.statistics import Rows, standardise, weighted_mean, weighted_variance
from upswing.networks.agent import Agent, blend, scale_values
from upswing.networks.critics import CriticDesign
from upswing.networks.encoder import KNEE, side_by_side
from upswing.networks.focus import focus, unfocus
from upswing.networks.layers import MLP
from upswing.settings.algorithms import ReplaySettings

_SEQUENCE_LENGTH = 16
_ROUNDING = 1e-5
_AVERAGED_UPDATES = 10
_LARGEST_WEIGHTS = 0.1


@stored("descent", "buffer", "reward_unit")
class ReplayState(NamedTuple):
    descent: FirstOrderState
    buffer: ReplayBuffer
    reward_unit: Scalar
    """The next update's reward scale, as a fraction of the running one. While it is under 1, updates are focused."""


@dataclass(frozen=True)
class PenaltyPPOReplay(ReplaySettings, Penalised):
    @property
    def critic_design(self) -> CriticDesign:
        forecasts = self.forecast_weight is not None
        return CriticDesign(True, self.value_samples, self.shared_trunk, self.critic_sizes, forecasts, averaged=True)

    def prepare(self, agent: Agent, rollout: Rollout, key: PRNGKeyArray) -> Batch:
        batch_key, action_key = jax.random.split(key)
        batch = make_batch(self, agent, rollout, batch_key)
        actions = draw_actions(agent, batch, self.actor_samples, action_key)
        return batch.with_extra(sampled_actions=actions, outcomes=outcomes_of(agent, rollout))

    def actor_term(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """The surrogate over several actions in each state, plus two pulls on the mean action."""
        agent = replace(agent, critic=agent.average_critic or agent.critic)
        batch = batch.first_half().read_by(agent)
        samples = ActionSamples.of(batch, batch.extra["sampled_actions"])
        advantage, new = compute_advantage(self, samples, *samples.values(agent)), agent.distribution(batch.inputs)
        loss, metrics = surrogate_loss(self, agent, samples, advantage)
        # An element that settles at a bound early on is seldom freed. The pull is in units of the advantages.
        unit = jax.lax.stop_gradient(jnp.sqrt(samples.mean(jnp.square(advantage))))
        centring = self.centring_weight * unit * agent.policy.off_centre(new)
        # Past a bound all the samples are clipped to one action, so the surrogate gives the mean no gradient.
        return loss + batch.mean(centring + agent.policy.overshoot(new)), metrics

    def critic_error(self, agent: Agent, batch: Batch) -> Scalar:
        """The critic's squared error, plus any forecast's in units of it, so that its weight suits any reward.

        A step's outcome shows an action's effects better than a return does.
        """
        if self.forecast_weight is None or batch.extra["outcomes"] is None:
            return critic_loss(agent, batch)
        value, forecast = agent.forecast(batch.inputs, batch.action)
        error = batch.mean(jnp.square(batch.target - value))
        weight = self.forecast_weight * jax.lax.stop_gradient(error)
        return error + weight * batch.mean(jnp.mean(jnp.square(batch.extra["outcomes"] - forecast), axis=1))

    def init(self, agent: Agent, example: Rollout) -> ReplayState:
        buffer = ReplayBuffer.empty(example, self.buffer_size, agent.policy.history)
        return ReplayState(super().init(agent, example), buffer, jnp.float32(1))

    def update(
        self, agent: Agent, state: PyTree, rollout: Rollout, key: PRNGKeyArray
    ) -> tuple[Agent, ReplayState, Metrics]:
        draw_key, replayed_key, fresh_key, *keys = jax.random.split(key, 5)
        kept, unit = state.buffer, jnp.float32(1)
        # A novelty bonus is not scaled with the rewards, so values that include it cannot change their unit.
        if self.focus and self.scale_rewards and self.novelty_weight is None:
            kept, unit = drop_poor_start(state.buffer, rollout, state.reward_unit < 1), state.reward_unit
        buffer = kept.add(rollout, self.novelty_weight)
        drawn = self._draw(buffer, rollout, draw_key)
        agent = scale_values(focus(agent, drawn.observation, drawn.valid_rows, self.weigh_features, unit < 1), 1 / unit)
        replayed = self.prepare(agent, in_unit(drawn, unit), replayed_key)
        fresh = self.prepare(agent, in_unit(rollout, unit), fresh_key)
        agent = fit_value_level(agent, replayed, unit < 1)
        agent, descent, metrics = self._descend(agent, state.descent, buffer, replayed, fresh, keys)
        agent = keep_output_small(keep_critic_small(agent), replayed, unit < 1)
        agent = scale_values(unfocus(follow_critic(agent, state.buffer.seen / len(rollout.reward))), unit)
        metrics = join_metrics(metrics, {"reward_unit": unit, "buffer_samples": buffer.held * buffer.shape[1]})
        return agent, ReplayState(descent, buffer, next_unit(unit, replayed, kept.held < state.buffer.held)), metrics

    def _draw(self, buffer: ReplayBuffer, rollout: Rollout, key: PRNGKeyArray) -> Rollout:
        """`update_ratio` samples for each of the rollout's, in its units."""
        assert rollout.reward_scale is not None
        count = -(-rollout.reward.size * self.update_ratio // _SEQUENCE_LENGTH)
        units = rollout.reward_scale, self.novelty_weight, rollout.usual_reward, rollout.cost_prices
        return buffer.draw(key, _SEQUENCE_LENGTH, count, self.recency, *units)

    def _descend(
        self,
        agent: Agent,
        state: FirstOrderState,
        buffer: ReplayBuffer,
        replayed: Batch,
        fresh: Batch,
        keys: list[PRNGKeyArray],
    ) -> tuple[Agent, FirstOrderState, Metrics]:
        """As `fit`, but only the critic learns until the buffer has warmed up."""
        warmed_up = buffer.has_seen(self.reuse.warm_up)
        critic_rate = self.learning_rate if self.critic_learning_rate is None else self.critic_learning_rate
        now = self.with_floats({"learning_rate": warmed_up * self.learning_rate, "critic_learning_rate": critic_rate})
        agent, descent, metrics = now.fit(agent, state, replayed, fresh, keys)
        # No rule adapts during the warm-up, when it would mistake the still actor for one that is held back too hard.
        adapted = jax.tree.map(lambda new, old: jnp.where(warmed_up, new, old), descent.adapted, state.adapted)
        return agent, descent._replace(adapted=adapted), metrics


def keep_critic_small(agent: Agent) -> Agent:
    """Scale the critic's hidden layers down. They are normalised, so its values stay as they are.

    Adam's steps have a fixed size, so weights that were left to grow would learn ever more slowly.
    """
    body = agent.critic.body
    # A subclass may ask for another critic.
    if not (isinstance(body, MLP) and body.activation == "normalised-relu"):
        return agent
    layers = tuple(layer.no_larger_than(_LARGEST_WEIGHTS) for layer in body.layers)
    return replace(agent, critic=replace(agent.critic, body=replace(body, layers=layers)))


def follow_critic(agent: Agent, earlier_updates: ScalarLike) -> Agent:
    """Move the average towards the critic. It spans a tenth of `earlier_updates`, and at most ten.

    The latest weights are noisy from their last minibatches, and an actor that asked them would chase that noise.
    """
    if agent.average_critic is None:
        return agent
    share = 1 / jnp.clip(jnp.divide(earlier_updates, 10), 1, _AVERAGED_UPDATES)
    return replace(agent, average_critic=blend(agent.average_critic, agent.critic, share))


def outcomes_of(agent: Agent, rollout: Rollout) -> Float[Array, "n outcome"] | None:
    """Each step's reward and change in the features, with a mean square of 1. None if the critic makes no forecast.

    A feature that the encoder turns down counts for less, or many such could drown the few that matter.
    """
    if getattr(agent.critic, "forecaster", None) is None:
        return None
    rows = to_rows(agent, (rollout.reward, rollout.observation, rollout.final_observation))
    before, after = (agent.policy.encoder(view) for view in rows[1:])
    weight = row_weights(agent, rollout)
    changes = None if before is None or after is None else jax.vmap(_change, (1, 1, None), 1)(before, after, weight)
    outcomes = jax.vmap(standardise, (1, None), 1)(side_by_side(rows[0][:, None], changes), weight)
    gain = agent.policy.encoder.gain
    outcomes *= jnp.pad(jnp.square(gain), (1, outcomes.shape[1] - 1 - gain.size), constant_values=1)
    return outcomes * jax.lax.rsqrt(jnp.mean(weight @ jnp.square(outcomes)) + 1e-9)


def _change(before: Rows, after: Rows, weight: Rows) -> Rows:
    """0 for a feature such as a clock, whose change varies by rounding alone. Standardised, that would be noise."""
    # A jump to or from a far outlier cannot be forecast, and would drown every other change.
    change = jnp.where(jnp.maximum(jnp.abs(before), jnp.abs(after)) > 2 * KNEE, 0, after - before)
    size = weighted_mean(jnp.square(jnp.where(weight > 0, before, 0)), weight)
    return jnp.where(weighted_variance(change, weight) > _ROUNDING**2 * size, change, 0)
