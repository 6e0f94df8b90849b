"""What a stage is: one step of processing that is wrapped around an algorithm's update."""

import abc
from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, TypeVar

from jaxtyping import PRNGKeyArray, PyTree, ScalarLike

from upswing.algorithms.algorithm import Algorithm, Metrics
from upswing.core.rollout import Rollout
from upswing.learning.outliers import WorstValues
from upswing.networks.agent import Agent
from upswing.networks.layers import Builder

State = TypeVar("State")


class Context(NamedTuple):
    """What passes through the stages, on the way in to the algorithm's update and on the way back."""

    algorithm: Algorithm
    agent: Agent
    rollout: Rollout
    key: PRNGKeyArray
    metrics: Metrics
    worst_values: tuple[WorstValues, ...] = ()
    """The reward's and then the observations', from which the user is warned of outliers."""
    reward_unit: ScalarLike = 1.0
    """The scale by which this update's rewards were divided, as a fraction of the running scale."""
    scale_change: ScalarLike = 1.0
    """The running reward scale before this rollout over that after it, and at most 1."""


Proceed = Callable[[Context], Context]
"""Runs the later stages, and then the algorithm's update."""


class Stage(abc.ABC, Generic[State]):
    """A stage may change the context, calls `proceed` once, and may change what comes back."""

    name: ClassVar[str]
    """Its state's name in a checkpoint."""

    def applies(self, algorithm: Algorithm) -> bool:
        return True

    def init(self, agent: Agent, lanes: int, builder: Builder) -> PyTree:
        """Its first state, if it has any."""
        return None

    @abc.abstractmethod
    def run(self, state: State, context: Context, proceed: Proceed) -> tuple[State, Context]: ...
