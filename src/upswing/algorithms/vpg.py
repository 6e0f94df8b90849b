"""Vanilla policy gradient: one policy step per rollout, then several critic steps."""

from dataclasses import dataclass

import jax
from jaxtyping import PRNGKeyArray, Scalar

from upswing.algorithms.base import Algorithm, Metrics
from upswing.algorithms.batch import Batch, critic_loss, diagnostics, make_batch
from upswing.algorithms.descent import ACTOR, CRITIC, descend
from upswing.core.rollout import Rollout
from upswing.maths.adam import AdamState, adam_step
from upswing.networks.agent import Agent
from upswing.settings.algorithms import VPGSettings

Optimisers = dict[str, AdamState]


@dataclass(frozen=True)
class VPG(VPGSettings, Algorithm):
    def init(self, agent: Agent, example: Rollout) -> Optimisers:
        return {"actor": ACTOR.start(agent), "critic": CRITIC.start(agent)}

    def actor_loss(self, agent: Agent, batch: Batch) -> Scalar:
        """−E[log π(a|s)·A], whose gradient is the score-function estimate, less the entropy bonus."""
        policy = agent.distribution(batch.inputs)
        return -batch.mean(policy.log_prob(batch.action) * batch.advantage + self.entropy_weight * policy.entropy())

    def update(
        self, agent: Agent, state: Optimisers, rollout: Rollout, key: PRNGKeyArray
    ) -> tuple[Agent, Optimisers, Metrics]:
        batch_key, critic_key = jax.random.split(key)
        batch = make_batch(self, agent, rollout, batch_key)
        vector, rebuild = ACTOR.flatten(agent)
        gradient = ACTOR.gradient(self.actor_loss, agent, batch)
        vector, actor = adam_step(
            vector, gradient, state["actor"], self.policy_learning_rate, self.adam_epsilon, self.max_grad_norm
        )
        agent, critic, steps = descend(self, CRITIC, critic_loss, rebuild(vector), state["critic"], batch, critic_key)
        metrics = {
            "policy_loss": -batch.mean(agent.distribution(batch.inputs).log_prob(batch.action) * batch.advantage),
            "value_loss": critic_loss(agent, batch),
            "gradient_steps": steps,
        }
        return agent, {"actor": actor, "critic": critic}, {**metrics, **diagnostics(agent, batch)}
