"""Trust Region Policy Optimization (Schulman et al. 2015)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar

from upswing.algorithms.base import Algorithm, Metrics
from upswing.algorithms.batch import Batch, critic_loss, diagnostics, make_batch, mean_kl
from upswing.algorithms.descent import ACTOR, CRITIC, Vector, descend
from upswing.core.rollout import Rollout
from upswing.maths.adam import AdamState
from upswing.maths.trust_region import backtrack, natural_step
from upswing.networks.agent import Agent
from upswing.settings.algorithms import TRPOSettings


@dataclass(frozen=True)
class TRPO(TRPOSettings, Algorithm):
    def init(self, agent: Agent, example: Rollout) -> AdamState:
        return CRITIC.start(agent)

    def policy_step(self, agent: Agent, batch: Batch) -> tuple[Agent, Scalar]:
        """The agent after its policy step, and the fraction of the full step that it took: 0 if rejected."""
        start, rebuild = ACTOR.flatten(agent)

        def objective(vector: Vector) -> Scalar:
            new = rebuild(vector).distribution(batch.inputs)
            return batch.mean(batch.ratio(new) * batch.advantage + self.entropy_weight * new.entropy())

        def kl(vector: Vector) -> Scalar:
            return mean_kl(rebuild(vector), batch)

        before, gradient = jax.value_and_grad(objective)(start)
        # At the old policy, the KL's Hessian is the Fisher matrix.
        _, fisher = jax.linearize(jax.grad(kl), start)
        step = natural_step(lambda v: fisher(v) + self.cg_damping * v, gradient, self.max_kl, self.cg_iterations)

        def acceptable(fraction: Scalar) -> Array:
            candidate = start + fraction * step
            return (kl(candidate) <= self.max_kl) & (objective(candidate) > before) & jnp.any(candidate != start)

        fraction = backtrack(acceptable, self.backtrack_ratio, self.backtrack_steps)
        return rebuild(jnp.where(fraction > 0, start + fraction * step, start)), fraction

    def update(
        self, agent: Agent, state: AdamState, rollout: Rollout, key: PRNGKeyArray
    ) -> tuple[Agent, AdamState, Metrics]:
        batch_key, critic_key = jax.random.split(key)
        batch = make_batch(self, agent, rollout, batch_key)
        agent, fraction = self.policy_step(agent, batch)
        agent, state, steps = descend(self, CRITIC, critic_loss, agent, state, batch, critic_key)
        metrics = {
            "policy_loss": -batch.mean(batch.ratio(agent.distribution(batch.inputs)) * batch.advantage),
            "value_loss": critic_loss(agent, batch),
            "step_fraction": fraction,
            "step_rejected": fraction == 0,
            "gradient_steps": steps,
        }
        return agent, state, {**metrics, **diagnostics(agent, batch)}
