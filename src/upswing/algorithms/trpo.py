"""Trust Region Policy Optimization (Schulman et al. 2015)."""

from collections.abc import Callable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree, Scalar

from upswing.algorithms.algorithm import Algorithm, Metrics, join_metrics
from upswing.algorithms.parts.batch import Batch, make_batch
from upswing.algorithms.parts.optimisers import Parameters
from upswing.algorithms.parts.phase import Phase
from upswing.algorithms.parts.terms import diagnostics, evaluate_loss, mean_kl, with_critic_loss
from upswing.core.rollout import Rollout
from upswing.maths.kernels import standard_operations
from upswing.maths.trust_region import Vector, backtrack, natural_step
from upswing.networks.agent import Agent
from upswing.settings.algorithms import TRPOSettings


@dataclass(frozen=True)
class TRPO(TRPOSettings, Algorithm):
    """An update is one natural-gradient step on `loss`, and then gradient descent for the critic."""

    def prepare(self, agent: Agent, rollout: Rollout, key: PRNGKeyArray) -> Batch:
        return make_batch(self, agent, rollout, key)

    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """−E[r·A], less the entropy bonus."""
        new = agent.distribution(batch.inputs)
        objective = batch.ratio(new) * batch.advantage
        return -batch.mean(objective + self.entropy_weight * new.entropy()), {"policy_loss": -batch.mean(objective)}

    def policy_step(self, agent: Agent, batch: Batch) -> tuple[Agent, Scalar]:
        """The agent after its policy step, and the fraction of the full step that it took: 0 if rejected."""
        actor = Parameters(agent, ("actor",))
        start = actor.vector

        def objective(vector: Vector) -> Scalar:
            return -evaluate_loss(self.loss, actor.agent_with(vector), batch)[0]

        def kl(vector: Vector) -> Scalar:
            return mean_kl(actor.agent_with(vector), batch)

        before, gradient = jax.value_and_grad(objective)(start)
        fisher = _fisher_product(actor, batch)
        step = natural_step(lambda v: fisher(v) + self.cg_damping * v, gradient, self.max_kl, self.cg_iterations)

        def acceptable(fraction: Scalar) -> Array:
            candidate = start + fraction * step
            return (kl(candidate) <= self.max_kl) & (objective(candidate) > before) & jnp.any(candidate != start)

        fraction = backtrack(acceptable, self.backtrack_ratio, self.backtrack_steps)
        return actor.agent_with(jnp.where(fraction > 0, start + fraction * step, start)), fraction

    @property
    def critic_phase(self) -> Phase:
        return Phase(with_critic_loss(self.loss), trains=("critic", "auxiliary"))

    def init(self, agent: Agent, example: Rollout) -> PyTree:
        return self.critic_phase.init(self, agent)

    def update(self, agent: Agent, state: PyTree, rollout: Rollout, key: PRNGKeyArray) -> tuple[Agent, PyTree, Metrics]:
        batch_key, critic_key = jax.random.split(key)
        batch = self.prepare(agent, rollout, batch_key)
        agent, fraction = self.policy_step(agent, batch)
        agent, state, steps = self.critic_phase.run(self, agent, state, batch, batch, critic_key)
        built_in: Metrics = {"step_fraction": fraction, "step_rejected": fraction == 0, "gradient_steps": steps}
        return agent, state, join_metrics(self.critic_phase.loss(agent, batch)[1], built_in | diagnostics(agent, batch))


def _fisher_product(actor: Parameters, batch: Batch) -> Callable[[Vector], Vector]:
    """v ↦ JᵀMJ·v, where J is the Jacobian of the actor's outputs and M is the KL's Hessian in those.

    At the old policy this is the KL's whole Hessian, and costs less.
    """

    def outputs(vector: Vector) -> tuple[Array, Array]:
        agent = actor.agent_with(vector)
        return agent.policy.output(agent.hidden(batch.inputs), batch.inputs.head_start), agent.policy.actor.log_std

    def kl(point: tuple[Array, Array]) -> Scalar:
        policy = eqx.tree_at(lambda own: own.actor.log_std, actor.agent.policy, point[1])
        return batch.mean(batch.old.kl(policy.distribution_from(point[0], batch.inputs.mask)))

    now, pull_back = jax.vjp(outputs, actor.vector)
    _, curvature = jax.linearize(jax.grad(kl), now)
    # Our own kernels are arranged for reverse mode, and are slow in forward mode.
    with standard_operations():
        _, push_forward = jax.linearize(outputs, actor.vector)
    return lambda v: pull_back(curvature(push_forward(v)))[0]
