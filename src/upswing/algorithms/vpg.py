"""Vanilla policy gradient: one policy step per rollout, then several critic steps."""

import sys
from dataclasses import dataclass

from jaxtyping import PRNGKeyArray, Scalar

from upswing.algorithms.algorithm import Metrics
from upswing.algorithms.first_order import FirstOrder
from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.parts.pace import next_actor_pace
from upswing.algorithms.parts.phase import Phase
from upswing.algorithms.parts.terms import with_critic_loss
from upswing.networks.agent import Agent
from upswing.settings.algorithms import VPGSettings


@dataclass(frozen=True)
class VPG(VPGSettings, FirstOrder):
    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """−E[log π(a|s)·A], whose gradient is the score-function estimate, less the entropy bonus."""
        policy = agent.distribution(batch.inputs)
        objective = policy.log_prob(batch.action) * batch.advantage
        return -batch.mean(objective + self.entropy_weight * policy.entropy()), {"policy_loss": -batch.mean(objective)}

    def phases(self) -> dict[str, Phase]:
        rate = {"actor": self.actor_pace * self.policy_learning_rate}
        one_step = Phase(self.loss, ("actor",), 1, sys.maxsize, learning_rates=rate, momentum=self.policy_momentum)
        return {"actor": one_step, "main": Phase(with_critic_loss(self.loss), trains=("critic", "auxiliary"))}

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        return {"actor_pace": next_actor_pace(self, metrics["kl"])}
