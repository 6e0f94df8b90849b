"""An agent's trainable parameters as one flat vector, on which an optimiser is a few large operations."""

from collections.abc import Sequence

import equinox as eqx
from jax.flatten_util import ravel_pytree
from jaxtyping import Scalar

from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.parts.terms import Term
from upswing.maths.adam import Vector
from upswing.networks.agent import PARTS, Agent


class Parameters:
    """The float arrays of the named parts of an agent, which are among `PARTS`.

    A checkpoint holds Adam's moments in the order of `vector`, which is the order of the networks' fields.
    """

    def __init__(self, agent: Agent, names: Sequence[str] = PARTS) -> None:
        self._agent, self.names = agent, tuple(names)
        self.trees, self._frozen = eqx.partition(agent.parts(names), eqx.is_inexact_array)
        self.vector, self.unflatten = ravel_pytree(self.trees)

    def agent_with(self, vector: Vector) -> Agent:
        return self._agent.with_parts(self.names, eqx.combine(self.unflatten(vector), self._frozen))

    def value_and_gradient(self, term: Term, agent: Agent, batch: Batch) -> tuple[Scalar, Vector]:
        """A loss term at `agent`, and its gradient with respect to these parameters."""
        differentiated = eqx.filter_value_and_grad(lambda parts: term(agent.with_parts(self.names, parts), batch))
        value, gradient = differentiated(agent.parts(self.names))
        return value, ravel_pytree(gradient)[0]
