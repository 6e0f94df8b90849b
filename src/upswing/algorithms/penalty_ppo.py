"""Penalty PPO (Xu, Zhang and Ying): a Q critic and the actor, trained as one penalised problem."""

from dataclasses import dataclass

import jax
from jaxtyping import Scalar

from upswing.algorithms.algorithm import Metrics
from upswing.algorithms.parts.batch import Batch, compute_advantage
from upswing.algorithms.parts.penalty import Penalised
from upswing.algorithms.parts.proximal import surrogate_loss
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import PenaltyPPOSettings


@dataclass(frozen=True)
class PenaltyPPO(PenaltyPPOSettings, Penalised):
    @property
    def critic_design(self) -> CriticDesign:
        return CriticDesign(self.critic == "q", self.value_samples, self.shared_trunk)

    def actor_term(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """PPO's surrogate on G − V̂_w(s). Centring that inside the loss keeps the critic from gaining by a low V̂."""
        baseline = agent.state_value(batch.inputs, batch.probes) if self.live_advantage else batch.value
        baseline = baseline if self.baseline_gradient else jax.lax.stop_gradient(baseline)
        return surrogate_loss(self, agent, batch, compute_advantage(self, batch, batch.target, baseline))
