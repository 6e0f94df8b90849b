"""Penalty PPO (Xu, Zhang and Ying): a Q critic and the actor, trained as one penalised problem."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from upswing.algorithms.base import Metrics
from upswing.algorithms.batch import Batch, critic_loss
from upswing.algorithms.descent import BOTH, minibatches
from upswing.algorithms.proximal import Proximal
from upswing.core.errors import SettingError
from upswing.maths.statistics import standardise
from upswing.maths.surrogates import band_factor
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import PenaltyPPOSettings

_MEASURED_MINIBATCHES = 4


@dataclass(frozen=True)
class PenaltyPPO(PenaltyPPOSettings, Proximal):
    @property
    def critic_design(self) -> CriticDesign:
        return CriticDesign(self.critic == "q", self.value_samples, self.shared_trunk)

    @property
    def adaptive(self) -> tuple[str, ...]:
        return super().adaptive + (() if self.penalty_rule == "fixed" else ("penalty_weight",))

    def validate(self) -> None:
        super().validate()
        if self.min_penalty_weight > self.max_penalty_weight:
            raise SettingError("min_penalty_weight must be at most max_penalty_weight.")

    def advantage(self, agent: Agent, batch: Batch) -> Float[Array, " n"]:
        """G − V̂_w(s). It is centred inside the loss, or the literal objective would pay the critic to lower V̂."""
        baseline = agent.state_value(batch.inputs, batch.probes) if self.live_advantage else batch.value
        advantage = batch.target - (baseline if self.baseline_gradient else jax.lax.stop_gradient(baseline))
        return standardise(advantage, batch.share) if self.normalise_advantages else advantage

    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """−L(θ, w) + λ·E[(G − Q_w(s, a))²] (§4.3)."""
        batch = batch.read_by(agent)
        actor_loss, metrics = self.actor_loss(agent, batch, self.advantage(agent, batch))
        value_loss = critic_loss(agent, batch)
        metrics |= {"value_loss": value_loss, "penalty_weight": self.penalty_weight}
        return actor_loss + self.penalty_weight * value_loss, metrics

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
            return self.actor_loss(agent, minibatch, self.advantage(agent, minibatch))[0]

        def norms(minibatch: Batch) -> list[Scalar]:
            return [jnp.linalg.norm(BOTH.gradient(term, agent, minibatch)) for term in (actor_term, critic_loss)]

        few = jax.tree.map(lambda array: array[:_MEASURED_MINIBATCHES], minibatches(batch, self.minibatch_size, key))
        actor, critic = jax.lax.map(norms, few)
        return jnp.mean(actor), jnp.mean(critic)
