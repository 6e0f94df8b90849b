"""Optimising an agent's parameters with Adam on one flat vector, or with any Optax optimiser on each part."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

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

MOMENTUM = 0.9
"""Adam's usual β₁."""
AdamState: TypeAlias = optax.ScaleByAdamState
stored("count", mu="mean", nu="square")(AdamState)


def adam_state(parameters: Vector) -> AdamState:
    return optax.scale_by_adam().init(parameters)


def clip_norm(gradient: Vector, max_norm: ScalarLike | None) -> Vector:
    """The same as `optax.clip_by_global_norm`, which makes a PPO iteration 2% slower."""
    if max_norm is None:
        return gradient
    return gradient * (max_norm / jnp.maximum(jnp.sqrt(gradient @ gradient), max_norm))


def adam_step(
    parameters: Vector,
    gradient: Vector,
    state: AdamState,
    rate: ScalarLike,
    epsilon: ScalarLike,
    momentum: ScalarLike = MOMENTUM,
) -> tuple[Vector, AdamState]:
    """θ − α·m̂ / (√v̂ + ε) (Kingma and Ba 2015). Each parameter may have its own learning rate α."""
    direction, state = optax.scale_by_adam(momentum, eps=epsilon).update(gradient, state)
    return parameters - rate * direction, state


class Parameters:
    """The float arrays of the named parts of an agent, which are among `PARTS`.

    A checkpoint holds Adam's moments in the order of `vector`, which is the order of the networks' fields.
    """

    def __init__(self, agent: Agent, names: Sequence[str] = PARTS) -> None:
        self.agent, self.names = agent, tuple(names)
        self.trees, self._frozen = eqx.partition(agent.parts(names), eqx.is_inexact_array)
        self.vector, self.unflatten = ravel_pytree(self.trees)

    def agent_with(self, vector: Vector) -> Agent:
        return self.agent.with_parts(self.names, eqx.combine(self.unflatten(vector), self._frozen))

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
    momentum: ScalarLike

    def init(self) -> AdamState:
        state = adam_state(self.parameters.vector)
        return state._replace(count=jnp.zeros(len(self.parameters.names), jnp.int32)) if self.pausable else state

    def step(self, state: AdamState, step: Step) -> tuple[Vector, AdamState]:
        rate, limit = self._by_part(step.rates), self.settings.max_grad_norm
        adam = functools.partial(adam_step, rate=rate, epsilon=self.settings.adam_epsilon, momentum=self.momentum)
        if not self.pausable:
            return adam(step.vector, clip_norm(step.gradient, limit), state)
        gradient = clip_norm(step.gradient * (rate > 0), limit)
        each = [adam(step.vector, gradient, state._replace(count=count)) for count in state.count]
        moments = _where(rate > 0, each[0][1][1:], state[1:])
        counts = state.count + (jnp.array(step.rates) > 0)
        return self._by_part([vector for vector, _ in each]), AdamState(counts, *moments)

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

    A part whose learning rate is 0 keeps its weights and its optimiser's state, and has no share in the clip.
    """

    settings: AlgorithmSettings
    parameters: Parameters
    make: Callable[[ScalarLike], optax.GradientTransformation]

    def init(self) -> dict[str, PyTree]:
        parts = zip(self.parameters.names, self.parameters.trees, strict=True)
        return {name: self.make(self.settings.learning_rate).init(x) for name, x in parts if jax.tree.leaves(x)}

    def step(self, state: dict[str, PyTree], step: Step) -> tuple[Vector, dict[str, PyTree]]:
        before, gradients = self.parameters.unflatten(step.vector), self.parameters.unflatten(step.gradient)
        moves = [jnp.greater(rate, 0) for rate in step.rates]
        moving = [_where(x, own, jax.tree.map(jnp.zeros_like, own)) for x, own in zip(moves, gradients, strict=True)]
        clipped = self.parameters.unflatten(clip_norm(_flatten(moving), self.settings.max_grad_norm))
        parts, state = list(before), dict(state)
        for index, name in enumerate(self.parameters.names):
            if name not in state:
                continue

            def loss_at(part: PyTree, index: int = index) -> Scalar:
                return step.loss_at(_flatten([*before[:index], part, *before[index + 1 :]]))

            optimiser = optax.with_extra_args_support(self.make(step.rates[index]))
            own = _with_hyperparameters(state[name], optimiser.init(before[index]))
            # A line search needs these three to agree, so all are of the loss before any part has moved.
            extra = {"value": step.loss, "grad": gradients[index], "value_fn": loss_at}
            change, own = optimiser.update(clipped[index], own, before[index], **extra)
            after = optax.apply_updates(before[index], change)
            if name == "actor" and not self.parameters.agent.policy.learn_std:
                # Its gradient is zero, but weight decay would move it.
                after = eqx.tree_at(lambda actor: actor.log_std, after, before[index].log_std)
            parts[index], state[name] = _where(moves[index], (after, own), (before[index], state[name]))
        return _flatten(parts), state


def create_optimiser(
    settings: AlgorithmSettings, parameters: Parameters, pausable: bool, momentum: ScalarLike
) -> FlatAdam | OptaxByPart:
    if settings.optimiser == "adam":
        return FlatAdam(settings, parameters, pausable, momentum)
    return OptaxByPart(settings, parameters, references.load(settings.optimiser))


def _with_hyperparameters(state: PyTree, fresh: PyTree) -> PyTree:
    """`optax.inject_hyperparams` reads its learning rate from its state, so that is taken from a `fresh` one."""

    def is_injected(node: PyTree) -> bool:
        return hasattr(node, "hyperparams")

    def renew(old: PyTree, new: PyTree) -> PyTree:
        return old._replace(hyperparams=new.hyperparams) if is_injected(old) else old

    return jax.tree.map(renew, state, fresh, is_leaf=is_injected)


def _where(condition: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), chosen, other)


def _flatten(parts: PyTree) -> Vector:
    return ravel_pytree(parts)[0]
