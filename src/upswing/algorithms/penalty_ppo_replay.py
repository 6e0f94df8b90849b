"""Penalty PPO with replay: the critic learns from old samples, and the actor from actions that it never took."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, Scalar

from upswing.algorithms.base import Metrics, Replay
from upswing.algorithms.batch import Batch, make_batch
from upswing.algorithms.choices import Choices, draw_choices
from upswing.algorithms.first_order import FirstOrderState
from upswing.algorithms.forecast import Outcomes, error_with_forecast, outcomes_of
from upswing.algorithms.penalised import Penalised
from upswing.algorithms.replay_buffer import ReplayBuffer
from upswing.core.errors import SettingError
from upswing.core.rollout import Rollout
from upswing.maths.distributions import RawAction
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import ReplaySettings

_STRETCH = 16


class Extra(NamedTuple):
    choices: list[RawAction] | None
    outcomes: Outcomes | None


class ReplayState(NamedTuple):
    descent: FirstOrderState
    buffer: ReplayBuffer


@dataclass(frozen=True)
class PenaltyPPOReplay(ReplaySettings, Penalised):
    @property
    def critic_design(self) -> CriticDesign:
        forecasts = self.forecast_weight is not None
        return CriticDesign(True, self.value_samples, self.shared_trunk, self.critic_sizes, forecasts)

    @property
    def replay(self) -> Replay:
        return Replay(self.buffer_size, self.update_ratio * self.num_envs * self.rollout_steps)

    def validate(self) -> None:
        super().validate()
        if self.returns != "gae":
            raise SettingError("penalty-ppo-replay replays parts of episodes, so its returns must be gae.")
        if self.target_kl is not None and self.epochs == 1:
            raise SettingError("target_kl ends an update between epochs, so it needs epochs over 1.")

    def prepare(self, agent: Agent, rollout: Rollout, key: PRNGKeyArray) -> Batch:
        batch_key, choice_key = jax.random.split(key)
        batch = make_batch(self, agent, rollout, batch_key)
        choices = draw_choices(agent, batch, self.actor_samples, choice_key)
        return batch._replace(extra=Extra(choices, outcomes_of(agent, rollout)))

    def actor_term(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """The surrogate over every choice. A mean far past a bound would get no gradient, so it is drawn back."""
        batch = batch.first_half().read_by(agent)
        choices = Choices.of(batch, batch.extra.choices)
        loss, metrics = self.actor_loss(agent, choices, choices.advantage(agent, self.normalise_advantages))
        return loss + batch.mean(agent.policy.overshoot(agent.distribution(batch.inputs))), metrics

    def critic_error(self, agent: Agent, batch: Batch) -> Scalar:
        if self.forecast_weight is None or batch.extra.outcomes is None:
            return super().critic_error(agent, batch)
        return error_with_forecast(agent, batch, batch.extra.outcomes, self.forecast_weight)

    def init(self, agent: Agent, example: Rollout) -> Any:
        return ReplayState(super().init(agent, example), ReplayBuffer.empty(example, self.buffer_size))

    def update(self, agent: Agent, state: Any, rollout: Rollout, key: PRNGKeyArray) -> tuple[Agent, Any, Metrics]:
        draw_key, replayed_key, fresh_key, *keys = jax.random.split(key, 5)
        buffer = state.buffer.add(rollout, self.novelty_weight)
        count = -(-rollout.reward.size * self.update_ratio // _STRETCH)
        units = rollout.reward_scale, self.novelty_weight, rollout.usual_reward
        drawn = buffer.draw(draw_key, _STRETCH, count, self.recency, *units)
        replayed, fresh = self.prepare(agent, drawn, replayed_key), self.prepare(agent, rollout, fresh_key)
        ready = buffer.has_seen(self.warm_up_steps or 0)
        critic_rate = self.learning_rate if self.critic_learning_rate is None else self.critic_learning_rate
        now = self.with_values({"learning_rate": ready * self.learning_rate, "critic_learning_rate": critic_rate})
        agent, descent, metrics = now.fit(agent, state.descent, replayed, fresh, *keys)
        # A rule would take the still actor for one that is held back too hard.
        adapted = jax.tree.map(lambda new, old: jnp.where(ready, new, old), descent.adapted, state.descent.adapted)
        return agent, ReplayState(descent._replace(adapted=adapted), buffer), metrics
