"""Optimising an agent's parameters as one flat vector, with our Adam or with any of Optax's optimisers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree, Scalar, ScalarLike

from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.parts.terms import Term
from upswing.core import references
from upswing.maths.adam import AdamState, Vector, adam_step, clip_norm
from upswing.networks.agent import PARTS, Agent
from upswing.settings.algorithms import AlgorithmSettings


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


class Step(NamedTuple):
    """What an optimiser is given on one minibatch."""

    vector: Vector
    gradient: Vector
    rates: Sequence[ScalarLike]
    """The learning rate of each part."""
    loss: Scalar
    loss_at: Callable[[Vector], Scalar]


class Adam(NamedTuple):
    """With `pausable`, a part whose learning rate is 0 keeps its moments as they are."""

    settings: AlgorithmSettings
    parameters: Parameters
    pausable: bool

    def init(self) -> AdamState:
        return AdamState.start(self.parameters.vector.size, self.pausable)

    def step(self, state: AdamState, step: Step) -> tuple[Vector, AdamState]:
        rate, limits = self._rate_of_each(step.rates), (self.settings.adam_epsilon, self.settings.max_grad_norm)
        if not self.pausable:
            return adam_step(step.vector, step.gradient, state, rate, *limits)
        vector, moved = adam_step(step.vector, step.gradient * (rate > 0), state, rate, *limits)
        return vector, _where(rate > 0, moved, state)

    def _rate_of_each(self, rates: Sequence[ScalarLike]) -> Array:
        """The learning rate of each parameter, or one scalar if they all have the same."""
        sizes = [sum(leaf.size for leaf in jax.tree.leaves(part)) for part in self.parameters.trees]
        each = jnp.asarray(rates[0])
        for index in range(1, len(rates)):
            if sizes[index] and any(rates[index] is not earlier for earlier in rates[:index]):
                each = jnp.where(jnp.arange(sum(sizes)) < sum(sizes[:index]), each, rates[index])
        return each


class Optax(NamedTuple):
    """One Optax optimiser for each part. It sees the part's own pytree, as layer-wise optimisers need to.

    A part whose learning rate is 0 keeps its weights and its optimiser's state as they are.
    """

    settings: AlgorithmSettings
    parameters: Parameters
    make: Callable[[ScalarLike], PyTree]

    def init(self) -> dict[str, PyTree]:
        parts = zip(self.parameters.names, self.parameters.trees, strict=True)
        return {name: self.make(self.settings.learning_rate).init(x) for name, x in parts if jax.tree.leaves(x)}

    def step(self, state: dict[str, PyTree], step: Step) -> tuple[Vector, dict[str, PyTree]]:
        import optax

        parts, state = list(self.parameters.unflatten(step.vector)), dict(state)
        gradients = self.parameters.unflatten(clip_norm(step.gradient, self.settings.max_grad_norm))
        for index, name in enumerate(self.parameters.names):
            if name not in state:
                continue

            def loss_at(part: PyTree, index: int = index, others: tuple[PyTree, ...] = tuple(parts)) -> Scalar:
                return step.loss_at(_flatten([*others[:index], part, *others[index + 1 :]]))

            optimiser = optax.with_extra_args_support(self.make(step.rates[index]))
            # A line search also needs the loss.
            extra = {"value": step.loss, "grad": gradients[index], "value_fn": loss_at}
            change, moved = optimiser.update(gradients[index], state[name], parts[index], **extra)
            after = optax.apply_updates(parts[index], change), moved
            parts[index], state[name] = _where(jnp.greater(step.rates[index], 0), after, (parts[index], state[name]))
        return _flatten(parts), state


def create_optimiser(settings: AlgorithmSettings, parameters: Parameters, pausable: bool) -> Adam | Optax:
    if settings.optimiser == "adam":
        return Adam(settings, parameters, pausable)
    return Optax(settings, parameters, references.load(settings.optimiser))


def _where(condition: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), chosen, other)


def _flatten(parts: PyTree) -> Vector:
    return ravel_pytree(parts)[0]
