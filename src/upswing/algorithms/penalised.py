"""Penalty PPO's objective, with or without replay: the actor's term plus λ times the critic's."""

import abc
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar, ScalarLike

from upswing.algorithms.base import Metrics
from upswing.algorithms.batch import Batch, critic_loss
from upswing.algorithms.descent import BOTH, minibatches
from upswing.algorithms.proximal import Proximal
from upswing.core.errors import SettingError
from upswing.maths.statistics import weighted_variance
from upswing.maths.surrogates import band_factor
from upswing.networks.agent import Agent
from upswing.settings.algorithms import PenaltySettings

_MEASURED_MINIBATCHES = 4


def td_error(agent: Agent, batch: Batch) -> Scalar:
    """The root mean square of G − Q over the deviation of G: 0 for a perfect critic, 1 for the best constant."""
    return jnp.sqrt(critic_loss(agent, batch) / (weighted_variance(batch.target, batch.share) + 1e-16))


@dataclass(frozen=True)
class Penalised(PenaltySettings, Proximal):
    @property
    def adaptive(self) -> tuple[str, ...]:
        return super().adaptive + (() if self.penalty_rule == "fixed" else ("penalty_weight",))

    @property
    def pauses(self) -> bool:
        return any(limit is not None for limits in self._freezes.values() for limit in limits)

    def validate(self) -> None:
        super().validate()
        if self.min_penalty_weight > self.max_penalty_weight:
            raise SettingError("min_penalty_weight must be at most max_penalty_weight.")
        for part, (above, below) in self._freezes.items():
            if above is not None and below is not None and above <= below:
                raise SettingError(f"freeze_{part}_above must be over freeze_{part}_below, or the {part} never moves.")

    @abc.abstractmethod
    def actor_term(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """−L(θ, w)."""

    def critic_error(self, agent: Agent, batch: Batch) -> Scalar:
        return critic_loss(agent, batch)

    def critic_loss(self, agent: Agent, batch: Batch) -> Scalar:
        if self.gradient_penalty is None:
            return self.critic_error(agent, batch)
        slope = batch.mean(agent.squared_slope(batch.inputs, batch.action))
        return self.critic_error(agent, batch) + self.gradient_penalty * slope

    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """−L(θ, w) + λ·E[(G − Q_w(s, a))²] (§4.3). A frozen part's term is dropped, since a trunk may be shared."""
        batch = batch.read_by(agent)
        actor_loss, metrics = self.actor_term(agent, batch)
        metrics |= {"value_loss": critic_loss(agent, batch), "td_error": td_error(agent, batch)}
        actor_moves, critic_moves = self._moving(agent, batch) or (1, 1)
        loss = actor_moves * actor_loss + critic_moves * self.penalty_weight * self.critic_loss(agent, batch)
        return loss, metrics | {"penalty_weight": self.penalty_weight}

    def learning_rates(self, agent: Agent, batch: Batch) -> tuple[ScalarLike, ScalarLike] | None:
        rates, moving = super().learning_rates(agent, batch), self._moving(agent, batch)
        if moving is None:
            return rates
        actor, critic = rates or (self.learning_rate, self.learning_rate)
        return actor * moving[0], critic * moving[1]

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        """Halve λ when the critic's term outweighs the actor's by 1.5, and double it in the opposite case."""
        adapted = super().adapt(agent, batch, metrics, key)
        if self.penalty_rule == "fixed":
            return adapted
        if self.penalty_rule == "losses":
            actor, critic = jnp.abs(metrics["policy_loss"]), metrics["value_loss"]
        else:
            actor, critic = self.gradient_norms(agent, batch, key)
        weight = self.penalty_weight / band_factor(self.penalty_weight * critic, actor)
        return adapted | {"penalty_weight": jnp.clip(weight, self.min_penalty_weight, self.max_penalty_weight)}

    def gradient_norms(self, agent: Agent, batch: Batch, key: PRNGKeyArray) -> tuple[Scalar, Scalar]:
        """The norms of the two terms' gradients, on minibatches because those are what the optimiser sees."""

        def actor_term(agent: Agent, minibatch: Batch) -> Scalar:
            return self.actor_term(agent, minibatch.read_by(agent))[0]

        def norms(minibatch: Batch) -> list[Scalar]:
            return [jnp.linalg.norm(BOTH.gradient(term, agent, minibatch)) for term in (actor_term, self.critic_loss)]

        few = jax.tree.map(lambda array: array[:_MEASURED_MINIBATCHES], minibatches(batch, self.minibatch_size, key))
        actor, critic = jax.lax.map(norms, few)
        return jnp.mean(actor), jnp.mean(critic)

    @property
    def _freezes(self) -> dict[str, tuple[float | None, float | None]]:
        return {
            "actor": (self.freeze_actor_above, self.freeze_actor_below),
            "critic": (self.freeze_critic_above, self.freeze_critic_below),
        }

    def _moving(self, agent: Agent, batch: Batch) -> list[Array] | None:
        """Whether the actor and the critic may move on this minibatch, or None if nothing is ever frozen."""
        if not self.pauses:
            return None
        error = td_error(agent, batch)
        return [
            (error <= (jnp.inf if above is None else above)) & (error >= (0 if below is None else below))
            for above, below in self._freezes.values()
        ]
