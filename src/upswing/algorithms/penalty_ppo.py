"""Penalty PPO (Xu, Zhang and Ying): a Q critic and the actor, trained as one penalised problem."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Float, Scalar

from upswing.algorithms.base import Metrics
from upswing.algorithms.batch import Batch
from upswing.algorithms.penalised import Penalised
from upswing.maths.statistics import standardise
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import PenaltyPPOSettings


@dataclass(frozen=True)
class PenaltyPPO(PenaltyPPOSettings, Penalised):
    @property
    def critic_design(self) -> CriticDesign:
        return CriticDesign(self.critic == "q", self.value_samples, self.shared_trunk)

    def advantage(self, agent: Agent, batch: Batch) -> Float[Array, " n"]:
        """G − V̂_w(s). It is centred inside the loss, or the literal objective would pay the critic to lower V̂."""
        baseline = agent.state_value(batch.inputs, batch.probes) if self.live_advantage else batch.value
        advantage = batch.target - (baseline if self.baseline_gradient else jax.lax.stop_gradient(baseline))
        return standardise(advantage, batch.share) if self.normalise_advantages else advantage

    def actor_term(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        return self.actor_loss(agent, batch, self.advantage(agent, batch))
