"""The base class of algorithms that minimise a loss by gradient descent."""

import abc
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree, Scalar

from upswing.algorithms.algorithm import Algorithm, Metrics, join_metrics
from upswing.algorithms.parts.batch import Batch, make_batch
from upswing.algorithms.parts.phase import Phase
from upswing.algorithms.parts.terms import diagnostics, evaluate_loss
from upswing.core.errors import SettingError
from upswing.core.rollout import Rollout
from upswing.core.stored import stored
from upswing.networks.agent import Agent
from upswing.settings.schedule import Schedule


@stored("optimisers", "adapted")
class FirstOrderState(NamedTuple):
    optimisers: dict[str, PyTree]
    """The state of each phase's optimiser."""
    adapted: dict[str, Scalar]
    """The present value of each setting in `adaptive`."""


@dataclass(frozen=True)
class FirstOrder(Algorithm):
    """An update is `prepare`, then each of the `phases`, then `adapt`. A subclass need only define `loss`."""

    def prepare(self, agent: Agent, rollout: Rollout, key: PRNGKeyArray) -> Batch:
        """Turn the rollout into training samples."""
        return make_batch(self, agent, rollout, key)

    @abc.abstractmethod
    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """The number to minimise on a minibatch, and metrics. Those are logged for the whole batch, afterwards."""

    def phases(self) -> dict[str, Phase]:
        """The phases of an update by name, in order. The steps of "main" are logged as `gradient_steps`."""
        return {"main": Phase(self.loss)}

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        """The next update's value of each setting named in `adaptive`."""
        return {}

    def validate(self) -> None:
        super().validate()
        for name in self.adaptive:
            if isinstance(getattr(self, name), Schedule):
                raise SettingError(f"{name} is adapted by a rule, so it takes a first value and not a schedule.")

    def init(self, agent: Agent, example: Rollout) -> PyTree:
        optimisers = {name: phase.init(self, agent) for name, phase in self.phases().items()}
        return FirstOrderState(optimisers, {name: jnp.float32(getattr(self, name)) for name in self.adaptive})

    def update(self, agent: Agent, state: PyTree, rollout: Rollout, key: PRNGKeyArray) -> tuple[Agent, PyTree, Metrics]:
        prepare_key, *keys = jax.random.split(key, 3)
        batch = self.with_floats(state.adapted).prepare(agent, rollout, prepare_key)
        return self.fit(agent, state, batch, batch, keys)

    def fit(
        self, agent: Agent, state: FirstOrderState, batch: Batch, measured: Batch, keys: list[PRNGKeyArray]
    ) -> tuple[Agent, FirstOrderState, Metrics]:
        """Run the phases on `batch`. The metrics, early stopping and `adapt` look at `measured`."""
        now, (descent_key, adapt_key) = self.with_floats(state.adapted), keys
        phases, optimisers, steps = now.phases(), dict(state.optimisers), {}
        for index, (name, phase) in enumerate(phases.items()):
            # Adding a phase leaves the main one's minibatches as they were.
            key = descent_key if name == "main" else jax.random.fold_in(descent_key, 2**30 + index)
            agent, optimisers[name], steps[name] = phase.run(now, agent, optimisers[name], batch, measured, key)
        own = {name: x for one in phases.values() for name, x in evaluate_loss(one.loss, agent, measured)[1].items()}
        built_in = {**diagnostics(agent, measured), "gradient_steps": steps.get("main", 0)}
        metrics = join_metrics(own, built_in) | state.adapted
        adapted = state.adapted | now.adapt(agent, measured, metrics, adapt_key)
        return agent, FirstOrderState(optimisers, adapted), metrics
