"""Proximal Policy Optimization (Schulman et al. 2017)."""

from dataclasses import dataclass

from jaxtyping import PRNGKeyArray, Scalar

from upswing.algorithms.algorithm import Metrics
from upswing.algorithms.first_order import FirstOrder
from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.parts.phase import Phase
from upswing.algorithms.parts.proximal import adapt_to_kl, proximal_phases, surrogate_loss
from upswing.algorithms.parts.terms import critic_loss
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import PPOSettings


@dataclass(frozen=True)
class PPO(PPOSettings, FirstOrder):
    """`batch.advantage` is GAE, computed by `make_batch` from `gamma` and `gae_lambda` before the update."""

    @property
    def critic_design(self) -> CriticDesign:
        return CriticDesign(shared_trunk=self.shared_trunk)

    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """−L(θ) + c·E[(G − V(s))²] (eq. 9)."""
        batch = batch.read_by(agent)
        actor_loss, metrics = surrogate_loss(self, agent, batch, batch.advantage)
        value_loss = critic_loss(agent, batch)
        return actor_loss + self.value_weight * value_loss, metrics | {"value_loss": value_loss}

    def phases(self) -> dict[str, Phase]:
        return proximal_phases(self, self.loss, critic_loss)

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        return adapt_to_kl(self, metrics)
