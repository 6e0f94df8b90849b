"""A first-order algorithm is a `prepare`, a `loss` and an optional `adapt`, handed to the shared loop."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar

from upswing.algorithms.base import Algorithm, Metrics
from upswing.algorithms.batch import Batch, diagnostics, make_batch
from upswing.algorithms.descent import BOTH, descend
from upswing.core.errors import SettingError
from upswing.core.rollout import Rollout
from upswing.maths.adam import AdamState
from upswing.networks.agent import Agent
from upswing.settings.schedule import Schedule


class FirstOrderState(NamedTuple):
    optimiser: AdamState
    adapted: dict[str, Scalar]


@dataclass(frozen=True)
class FirstOrder(Algorithm):
    """Minimises one loss over the actor and the critic together."""

    @property
    def adaptive(self) -> tuple[str, ...]:
        """The float settings that `adapt` changes. Each starts at the user's value, and is logged."""
        return ()

    def validate(self) -> None:
        for name in self.adaptive:
            if isinstance(getattr(self, name), Schedule):
                raise SettingError(f"{name} is adapted by a rule, so it takes a first value and not a schedule.")

    def prepare(self, agent: Agent, rollout: Rollout, key: PRNGKeyArray) -> Batch:
        return make_batch(self, agent, rollout, key)

    @abc.abstractmethod
    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """The number to minimise on a minibatch, and metrics. Those are logged for the whole batch, afterwards."""

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        """The next update's value of each setting named in `adaptive`."""
        return {}

    def stopping_rule(self, batch: Batch) -> Callable[[Agent], Array] | None:
        """A test that ends the update early, made after each epoch."""
        return None

    def init(self, agent: Agent, example: Rollout) -> FirstOrderState:
        return FirstOrderState(BOTH.start(agent), {name: jnp.float32(getattr(self, name)) for name in self.adaptive})

    def update(
        self, agent: Agent, state: FirstOrderState, rollout: Rollout, key: PRNGKeyArray
    ) -> tuple[Agent, FirstOrderState, Metrics]:
        now = self.with_values(state.adapted)
        prepare_key, descent_key, adapt_key = jax.random.split(key, 3)
        batch = now.prepare(agent, rollout, prepare_key)

        def loss(agent: Agent, minibatch: Batch) -> Scalar:
            return now.loss(agent, minibatch)[0]

        stop = now.stopping_rule(batch)
        agent, optimiser, steps = descend(now, BOTH, loss, agent, state.optimiser, batch, descent_key, stop)
        metrics = {**now.loss(agent, batch)[1], **diagnostics(agent, batch), "gradient_steps": steps, **state.adapted}
        return agent, FirstOrderState(optimiser, now.adapt(agent, batch, metrics, adapt_key)), metrics
