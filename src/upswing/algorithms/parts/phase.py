"""A phase of an update: epochs of minibatch gradient steps on one loss."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree, Scalar, ScalarLike

from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.parts.optimisers import MOMENTUM, FlatAdam, OptaxByPart, Parameters, Step, create_optimiser
from upswing.algorithms.parts.terms import Loss, evaluate_loss
from upswing.core.errors import SettingError
from upswing.maths.shuffle import shuffled_grid
from upswing.maths.statistics import mean_weights
from upswing.maths.trust_region import Vector
from upswing.networks.agent import PARTS, Agent
from upswing.settings.algorithms import AlgorithmSettings

RateFactors = Callable[[Agent, Batch], Mapping[str, ScalarLike]]
Descent = tuple[Vector, PyTree]
"""The parameters, and the optimiser's state."""


@dataclass(frozen=True)
class Phase:
    """Minimises `loss` with an optimiser of its own. What it leaves unset comes from the algorithm's settings."""

    loss: Loss
    trains: Sequence[str] = PARTS
    """The parts of the agent that it moves, out of "actor", "critic" and "auxiliary"."""
    epochs: int | None = None
    minibatch_size: int | None = None
    learning_rates: Mapping[str, ScalarLike] = field(default_factory=dict)
    """By part."""
    rate_factors: RateFactors | None = None
    """Gives factors for the parts' learning rates on each minibatch. At 0, a part's optimiser pauses too."""
    stop: Callable[[Agent, Batch], Array] | None = None
    """Asked after each epoch whether to end the phase early."""
    momentum: ScalarLike = MOMENTUM
    """The β₁ of the optimiser adam."""

    def __post_init__(self) -> None:
        if isinstance(self.trains, str):
            raise SettingError(f"A Phase's trains is a tuple, which needs a comma: trains=('{self.trains}',).")
        _check_parts("trains", self.trains)
        _check_parts("learning_rates", self.learning_rates)

    def init(self, settings: AlgorithmSettings, agent: Agent) -> PyTree:
        """The optimiser's first state."""
        return self._optimiser(settings, agent).init()

    def _optimiser(self, settings: AlgorithmSettings, agent: Agent) -> FlatAdam | OptaxByPart:
        return create_optimiser(settings, Parameters(agent, self.trains), self.rate_factors is not None, self.momentum)

    def run(
        self, settings: AlgorithmSettings, agent: Agent, state: PyTree, batch: Batch, measured: Batch, key: PRNGKeyArray
    ) -> tuple[Agent, PyTree, Scalar]:
        """Train on `batch`, asking `stop` about `measured`. Gives the agent, the state and the number of steps."""
        optimiser = self._optimiser(settings, agent)
        parameters = optimiser.parameters
        size = self.minibatch_size or settings.minibatch_size
        epochs = settings.epochs if self.epochs is None else self.epochs

        def loss(agent: Agent, minibatch: Batch) -> Scalar:
            return evaluate_loss(self.loss, agent, minibatch)[0]

        def step(descent: Descent, minibatch: Batch) -> tuple[Descent, None]:
            now = parameters.agent_with(descent[0])
            value, gradient = parameters.value_and_gradient(loss, now, minibatch)
            rates = self._rates(settings, now, minibatch)
            given = Step(descent[0], gradient, rates, value, lambda x: loss(parameters.agent_with(x), minibatch))
            return optimiser.step(descent[1], given), None

        def epoch(loop: tuple[Array, Array, Descent]) -> tuple[Array, Array, Descent]:
            done, _, descent = loop
            descent, _ = jax.lax.scan(step, descent, minibatches(batch, size, jax.random.fold_in(key, done)))
            stops = self.stop(parameters.agent_with(descent[0]), measured) if self.stop else jnp.bool(False)
            return done + 1, stops, descent

        start = jnp.int32(0), jnp.bool(False), (parameters.vector, state)
        done, _, (vector, state) = jax.lax.while_loop(lambda loop: (loop[0] < epochs) & ~loop[1], epoch, start)
        return parameters.agent_with(vector), state, done * float(_minibatch_count(batch, size))

    def _rates(self, settings: AlgorithmSettings, agent: Agent, minibatch: Batch) -> list[ScalarLike]:
        rates = {name: self.learning_rates.get(name, settings.learning_rate) for name in self.trains}
        factors = self.rate_factors(agent, minibatch) if self.rate_factors else {}
        _check_parts("rate_factors", factors)
        return [rate * factors[name] if name in factors else rate for name, rate in rates.items()]


def _check_parts(field: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in PARTS:
            raise SettingError(f"A Phase's {field} names '{name}', but an agent's parts are {', '.join(PARTS)}.")


def minibatches(batch: Batch, largest: int, key: PRNGKeyArray) -> Batch:
    """Shuffle the batch into [count, size]. The minibatches are equally large, with padding if need be."""
    samples, length, count = len(batch.weight), batch.sequence_length, _minibatch_count(batch, largest)
    if count == 1:
        return jax.tree.map(lambda array: array[None], batch)
    sequences = shuffled_grid(key, count, -(-samples // length // count))
    grid = (length * sequences[..., None] + jnp.arange(length, dtype=sequences.dtype)).reshape(count, -1)
    is_real = grid < samples if grid.size > samples else True
    rows = jnp.where(is_real, grid, grid % length)
    shuffled = jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), batch)
    return shuffled._replace(weight=mean_weights(jnp.where(is_real, shuffled.weight, 0)))


def _minibatch_count(batch: Batch, largest: int) -> int:
    return -(-len(batch.weight) // batch.sequence_length // max(largest // batch.sequence_length, 1))
