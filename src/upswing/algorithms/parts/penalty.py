"""Penalty PPO's objective, with or without replay: the actor's term plus λ times the critic's."""

import abc
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar

from upswing.algorithms.algorithm import Metrics
from upswing.algorithms.first_order import FirstOrder
from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.parts.optimisers import Parameters
from upswing.algorithms.parts.phase import Phase, minibatches
from upswing.algorithms.parts.proximal import adapt_to_kl, proximal_phases
from upswing.algorithms.parts.terms import critic_loss
from upswing.maths.statistics import weighted_variance
from upswing.maths.surrogates import band_factor
from upswing.networks.agent import Agent
from upswing.settings.algorithms import PenaltySettings

_MEASURED_MINIBATCHES = 4


@dataclass(frozen=True)
class Penalised(PenaltySettings, FirstOrder):
    """Joins an actor's term and a critic's error with the weight λ, and adapts λ to keep the two in balance."""

    @abc.abstractmethod
    def actor_term(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]: ...

    def critic_error(self, agent: Agent, batch: Batch) -> Scalar:
        return critic_loss(agent, batch)

    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """−L(θ, w) + λ·E[(G − Q_w(s, a))²] (§4.3). A frozen part's term is dropped, since a trunk may be shared."""
        batch, weight = batch.read_by(agent), self.penalty_weight
        actor_loss, metrics = self.actor_term(agent, batch)
        metrics |= {"value_loss": critic_loss(agent, batch), "td_error": td_error(agent, batch)}
        moves = self._unfrozen(agent, batch)
        loss = moves.get("actor", 1) * actor_loss + moves.get("critic", 1) * weight * self._critic_term(agent, batch)
        return loss, metrics | {"penalty_weight": weight}

    def _critic_term(self, agent: Agent, batch: Batch) -> Scalar:
        """The critic's error, plus any gradient penalty."""
        if self.gradient_penalty is None:
            return self.critic_error(agent, batch)
        slope = batch.mean(agent.squared_slope(batch.inputs, batch.action))
        return self.critic_error(agent, batch) + self.gradient_penalty * slope

    def phases(self) -> dict[str, Phase]:
        """PPO's phases on `loss`, in which a frozen part stands still."""
        return proximal_phases(self, self.loss, self._critic_term, self._unfrozen if self.freezes else None)

    def _unfrozen(self, agent: Agent, batch: Batch) -> dict[str, Array]:
        """For each part that has a `freeze_*` setting, whether the TD error on this minibatch lets it move."""
        if not self.freezes:
            return {}
        error = td_error(agent, batch)
        return {part: (error <= above) & (error >= below) for part, (above, below) in self.freezes.items()}

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        """Halve λ when the critic's term outweighs the actor's by 1.5, and double it in the opposite case."""
        adapted = adapt_to_kl(self, metrics)
        if self.penalty_rule == "fixed":
            return adapted
        if self.penalty_rule == "losses":
            actor, critic = jnp.abs(metrics["policy_loss"]), metrics["value_loss"]
        else:
            actor, critic = self._gradient_norms(agent, batch, key)
        weight = self.penalty_weight / band_factor(self.penalty_weight * critic, actor)
        return adapted | {"penalty_weight": jnp.clip(weight, self.min_penalty_weight, self.max_penalty_weight)}

    def _gradient_norms(self, agent: Agent, batch: Batch, key: PRNGKeyArray) -> tuple[Scalar, Scalar]:
        """The norms of the two terms' gradients, on minibatches because those are what the optimiser sees."""
        parameters = Parameters(agent, ("actor", "critic"))
        terms = lambda agent, minibatch: self.actor_term(agent, minibatch.read_by(agent))[0], self._critic_term

        def norms(minibatch: Batch) -> list[Scalar]:
            return [jnp.linalg.norm(parameters.value_and_gradient(term, agent, minibatch)[1]) for term in terms]

        shuffled = minibatches(batch, self.minibatch_size, key)
        actor, critic = jax.lax.map(norms, jax.tree.map(lambda array: array[:_MEASURED_MINIBATCHES], shuffled))
        return jnp.mean(actor), jnp.mean(critic)


def td_error(agent: Agent, batch: Batch) -> Scalar:
    """The root mean square of G − Q over the deviation of G: 0 for a perfect critic, 1 for the best constant."""
    return jnp.sqrt(critic_loss(agent, batch) / (weighted_variance(batch.target, batch.weight) + 1e-16))
