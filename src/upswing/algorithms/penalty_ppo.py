"""Penalty PPO (Xu, Zhang and Ying): a Q critic and the actor, trained as one penalised problem."""

from dataclasses import dataclass

import jax
from jaxtyping import PRNGKeyArray, Scalar

from upswing.algorithms.algorithm import Metrics
from upswing.algorithms.first_order import FirstOrder
from upswing.algorithms.parts.batch import Batch, compute_advantage
from upswing.algorithms.parts.penalty import PenalisedObjective
from upswing.algorithms.parts.phase import Phase
from upswing.algorithms.parts.proximal import surrogate_loss
from upswing.algorithms.parts.terms import critic_loss
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import PenaltyPPOSettings


@dataclass(frozen=True)
class PenaltyPPO(PenaltyPPOSettings, FirstOrder):
    @property
    def critic_design(self) -> CriticDesign:
        return CriticDesign(self.critic == "q", self.value_samples, self.shared_trunk)

    @property
    def objective(self) -> PenalisedObjective:
        return PenalisedObjective(self, self.actor_term, critic_loss)

    def actor_term(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """PPO's surrogate on G − V̂_w(s). Centring that inside the loss keeps the critic from gaining by a low V̂."""
        baseline = agent.state_value(batch.inputs, batch.probes) if self.live_advantage else batch.value
        baseline = baseline if self.baseline_gradient else jax.lax.stop_gradient(baseline)
        return surrogate_loss(self, agent, batch, compute_advantage(self, batch, batch.target, baseline))

    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        return self.objective.loss(agent, batch)

    def phases(self) -> dict[str, Phase]:
        return self.objective.phases(self.loss)

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        return self.objective.adapt(agent, batch, metrics, key)
