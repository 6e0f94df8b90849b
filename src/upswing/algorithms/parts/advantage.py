"""The advantage. Every algorithm forms it here, so whatever changes it reaches them all."""

from typing import Protocol

from jaxtyping import Array, Scalar

from upswing.maths.distributions import Joint
from upswing.networks.agent import Inputs
from upswing.settings.algorithms import AlgorithmSettings


class Samples(Protocol):
    """The state-action pairs that a surrogate is averaged over: a `Batch`, or replay's `ActionSamples`."""

    @property
    def inputs(self) -> Inputs: ...
    @property
    def old(self) -> Joint: ...
    @property
    def weight(self) -> Array: ...
    def mean(self, values: Array) -> Scalar: ...
    def standardise(self, values: Array) -> Array: ...
    def ratio(self, new: Joint) -> Array: ...


def compute_advantage(algorithm: AlgorithmSettings, samples: Samples, action_value: Array, baseline: Array) -> Array:
    """A = Q − V, standardised over the samples if `normalise_advantages` is on.

    `action_value` estimates Q(s, a), by a return or by a critic, and `baseline` estimates V(s).
    """
    advantage = action_value - baseline
    return samples.standardise(advantage) if algorithm.normalise_advantages else advantage
