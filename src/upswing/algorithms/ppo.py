"""Proximal Policy Optimization (Schulman et al. 2017)."""

from dataclasses import dataclass

from jaxtyping import Scalar

from upswing.algorithms.base import Metrics
from upswing.algorithms.batch import Batch, critic_loss
from upswing.algorithms.proximal import Proximal
from upswing.networks.agent import Agent
from upswing.settings.algorithms import PPOSettings


@dataclass(frozen=True)
class PPO(PPOSettings, Proximal):
    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """−L(θ) + c·E[(G − V(s))²], with the advantage fixed before the update (eq. 9)."""
        batch = batch.read_by(agent)
        actor_loss, metrics = self.actor_loss(agent, batch, batch.advantage)
        value_loss = critic_loss(agent, batch)
        return actor_loss + self.value_weight * value_loss, {**metrics, "value_loss": value_loss}
