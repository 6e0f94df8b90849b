"""Optimising an agent's parameters with Adam on one flat vector, or with any Optax optimiser on each part."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree, Scalar, ScalarLike

from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.parts.terms import Term
from upswing.core import references
from upswing.core.stored import stored
from upswing.maths.trust_region import Vector
from upswing.networks.agent import PARTS, Agent
from upswing.settings.algorithms import AlgorithmSettings

stored("count", mu="mean", nu="square")(optax.ScaleByAdamState)


def adam_state(parameters: Vector) -> optax.ScaleByAdamState:
    return optax.scale_by_adam().init(parameters)


def clip_norm(gradient: Vector, max_norm: ScalarLike | None) -> Vector:
    return gradient if max_norm is None else optax.clip_by_global_norm(max_norm).update(gradient, ())[0]


def adam_step(
    parameters: Vector, gradient: Vector, state: optax.ScaleByAdamState, rate: ScalarLike, epsilon: ScalarLike
) -> tuple[Vector, optax.ScaleByAdamState]:
    """θ − α·m̂ / (√v̂ + ε). Each parameter may have its own learning rate α."""
    direction, state = optax.scale_by_adam(eps=epsilon).update(gradient, state)
    return parameters - rate * direction, state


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


class FlatAdam(NamedTuple):
    """The default. If `pausable`, each part counts its own steps, and keeps its moments while its rate is 0."""

    settings: AlgorithmSettings
    parameters: Parameters
    pausable: bool

    def init(self) -> optax.ScaleByAdamState:
        state = adam_state(self.parameters.vector)
        return state._replace(count=jnp.zeros(len(self.parameters.names), jnp.int32)) if self.pausable else state

    def step(self, state: optax.ScaleByAdamState, step: Step) -> tuple[Vector, optax.ScaleByAdamState]:
        rate, limit, epsilon = self._by_part(step.rates), self.settings.max_grad_norm, self.settings.adam_epsilon
        if not self.pausable:
            return adam_step(step.vector, clip_norm(step.gradient, limit), state, rate, epsilon)
        gradient = clip_norm(step.gradient * (rate > 0), limit)
        each = [adam_step(step.vector, gradient, state._replace(count=count), rate, epsilon) for count in state.count]
        moments = _where(rate > 0, each[0][1][1:], state[1:])
        counts = state.count + (jnp.array(step.rates) > 0)
        return self._by_part([vector for vector, _ in each]), optax.ScaleByAdamState(counts, *moments)

    def _by_part(self, values: Sequence[ScalarLike]) -> Array:
        """For each parameter, the value of its part. It stays a scalar if all the parts have the same one."""
        sizes = [sum(leaf.size for leaf in jax.tree.leaves(part)) for part in self.parameters.trees]
        each = jnp.asarray(values[0])
        for index in range(1, len(values)):
            if sizes[index] and any(values[index] is not earlier for earlier in values[:index]):
                each = jnp.where(jnp.arange(sum(sizes)) < sum(sizes[:index]), each, values[index])
        return each


class OptaxByPart(NamedTuple):
    """One Optax optimiser for each part. It sees the part's own pytree, as layer-wise optimisers need to.

    A part whose learning rate is 0 keeps its weights and its optimiser's state as they are.
    """

    settings: AlgorithmSettings
    parameters: Parameters
    make: Callable[[ScalarLike], optax.GradientTransformation]

    def init(self) -> dict[str, PyTree]:
        parts = zip(self.parameters.names, self.parameters.trees, strict=True)
        return {name: self.make(self.settings.learning_rate).init(x) for name, x in parts if jax.tree.leaves(x)}

    def step(self, state: dict[str, PyTree], step: Step) -> tuple[Vector, dict[str, PyTree]]:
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


def create_optimiser(settings: AlgorithmSettings, parameters: Parameters, pausable: bool) -> FlatAdam | OptaxByPart:
    if settings.optimiser == "adam":
        return FlatAdam(settings, parameters, pausable)
    return OptaxByPart(settings, parameters, references.load(settings.optimiser))


def _where(condition: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), chosen, other)


def _flatten(parts: PyTree) -> Vector:
    return ravel_pytree(parts)[0]
