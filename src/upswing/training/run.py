"""What training gives back: the finished run, and each update on the way."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from upswing.collect.scoring import Evaluation
from upswing.core.spaces import Arrays, Layout
from upswing.networks.policy import Policy
from upswing.storage.checkpoint import LearnerState


@dataclass
class Update:
    """What a callback is given after each update."""

    step: int
    metrics: dict[str, float]
    policy: Policy
    stopped: bool = False

    def stop(self) -> None:
        """End the run here. It is saved as a finished one is, and can be resumed."""
        self.stopped = True


@dataclass(frozen=True)
class Run:
    folder: Path | None
    steps: int
    outcome: str
    """finished, target-reached, time-budget or stopped."""
    evaluation: Evaluation | None
    """The final policy's deterministic episodes."""
    policy: Policy = field(repr=False)
    best_policy: Policy = field(repr=False)
    """The policy of the best evaluation during training, or the final one if there was none."""
    metrics: dict[str, np.ndarray] = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    seconds: dict[str, float] = field(repr=False)
    _learner: LearnerState = field(repr=False)
    _layout: Layout = field(repr=False)

    @property
    def score(self) -> float | None:
        """The final policy's mean deterministic return on fresh episodes."""
        return self.evaluation.mean_return if self.evaluation else None

    def value(self, observation: Any) -> float:
        """The critic's estimate of the discounted return from one raw observation, in the reward's own units."""
        arrays = self._layout.zeros(1)
        self._layout.write(observation, arrays, 0)
        return float(_value(self._learner, arrays))


@jax.jit
def _value(learner: LearnerState, observation: Arrays) -> jax.Array:
    agent = learner.agent
    # A sampled V̂ is noisy, so it is averaged over copies of the state.
    inputs = agent.inputs(jax.tree.map(lambda array: array.repeat(256, axis=0), observation))
    values = agent.state_value(inputs, agent.probes(agent.distribution(inputs), jax.random.key(0)))
    return values.mean() * learner.rewards.scale
