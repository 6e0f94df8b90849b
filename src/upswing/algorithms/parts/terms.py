"""Loss terms and diagnostics that several algorithms share."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Scalar

from upswing.algorithms.algorithm import Metrics
from upswing.algorithms.parts.batch import Batch
from upswing.core.errors import SettingError
from upswing.maths.statistics import explained_variance
from upswing.networks.agent import Agent

Term = Callable[[Agent, Batch], Scalar]
Loss = Callable[[Agent, Batch], tuple[Scalar, Metrics]]
"""A number to minimise, with metrics to log."""


def evaluate_loss(loss: Loss, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
    """Call a loss that may be the user's, and check the form of its result."""
    match loss(agent, batch):
        case (value, dict() as metrics):
            return value, metrics
    raise SettingError("A loss must return a number and a dict of metrics. If it has none, write `return loss, {}`.")


def critic_loss(agent: Agent, batch: Batch) -> Scalar:
    """E[(G − V(s))²], or E[(G − Q(s, a))²] for a Q critic."""
    return batch.mean(jnp.square(batch.target - agent.prediction(batch.inputs, batch.action)))


def with_critic_loss(policy_loss: Loss) -> Loss:
    """The sum of a policy's loss and the critic's. A term that a subclass adds thus trains whatever it depends on."""

    def loss(agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        (own, metrics), value_loss = evaluate_loss(policy_loss, agent, batch), critic_loss(agent, batch)
        return own + value_loss, metrics | {"value_loss": value_loss}

    return loss


def mean_kl(agent: Agent, batch: Batch) -> Scalar:
    """E[KL(old‖new)]."""
    return batch.mean(batch.old.kl(agent.distribution(batch.inputs)))


def diagnostics(agent: Agent, batch: Batch) -> Metrics:
    """The metrics that every algorithm logs, for the agent after its update."""
    return {
        "kl": mean_kl(agent, batch),
        "entropy": batch.mean(agent.distribution(batch.inputs).entropy()),
        "explained_variance": explained_variance(batch.value, batch.target, batch.weight),
    }
