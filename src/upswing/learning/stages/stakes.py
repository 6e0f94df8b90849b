"""The stage that shortens an update in which little is at stake. It is a part of focus.

Standardised advantages make every update equally long. Once a policy seldom fails, most rollouts hold no failure, and
their advantages are noise. Full steps on those would undo what the rare failures have taught.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Scalar

from upswing.learning.stages import Context, Proceed
from upswing.networks.agent import Agent, taken_back
from upswing.networks.layers import Builder

_REMEMBERED_UPDATES = 30
# An update is whole while the critic's error is at least this share of its usual size.
_ORDINARY_ERROR = 0.5
_SHORTEST = 0.1


def no_usual_loss(agent: Agent, lanes: int, builder: Builder) -> np.ndarray:
    return np.zeros((), np.float32)


def shorten_quiet_updates(usual: Scalar, context: Context, proceed: Proceed) -> tuple[Scalar, Context]:
    """The state is a running mean of `value_loss`, which stands for the variance of the advantages."""
    done = proceed(context)
    # The constraints' stage shortens updates by a rule of its own.
    has_costs = context.rollout.costs is not None
    if not context.algorithm.focuses_on_rollout or has_costs or "value_loss" not in done.metrics:
        return usual, done
    loss = jnp.float32(done.metrics["value_loss"]).reshape(())
    share = jnp.where(usual > 0, jnp.clip(jnp.sqrt(loss / usual) / _ORDINARY_ERROR, _SHORTEST, 1), 1)
    parts = ("actor", "critic") if context.agent.shared_trunk else ("actor",)
    agent = taken_back(context.agent, done.agent, 1 - share, parts)
    usual += (loss - usual) / _REMEMBERED_UPDATES
    return usual, done._replace(agent=agent, metrics=done.metrics | {"update_share": share})
