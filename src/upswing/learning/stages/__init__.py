"""Stages: the steps of processing that are wrapped around an algorithm's update. `STAGES` in learner.py orders them."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, PRNGKeyArray, PyTree, ScalarLike

from upswing.algorithms.algorithm import Algorithm, Metrics
from upswing.core.rollout import Rollout
from upswing.learning.outliers import WorstValues
from upswing.networks.agent import Agent
from upswing.networks.layers import Builder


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
    relevance: Array | None = None
    """On the way back, any new `relevance` for the policy's encoder."""


Proceed = Callable[[Context], Context]
"""Runs the later stages, and then the algorithm's update."""


class Stage(NamedTuple):
    name: str
    """The name of its state in a checkpoint."""
    run: Callable[[PyTree, Context, Proceed], tuple[PyTree, Context]]
    """Takes its state, may change the context, calls `proceed` once, and gives its next state and what came back."""
    applies: Callable[[Algorithm], bool] = lambda algorithm: True
    """Whether the algorithm's settings turn it on. A stage runs if the learner has a state for it."""
    init: Callable[[Agent, int, Builder], PyTree] = lambda agent, lanes, builder: None
