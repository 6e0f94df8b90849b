"""What training gives back."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import PyTree

from upswing.analysis.constraints import ConstraintResult
from upswing.analysis.gap import Gap
from upswing.analysis.remarks import name_of_delivered
from upswing.core import references
from upswing.core.errors import UpswingError
from upswing.core.evaluation import Evaluation
from upswing.core.types import Table
from upswing.learning.learner import LearnerState
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.training.values import action_value, state_value


@dataclass(frozen=True)
class Delivery:
    """The policy that a run delivers, with its step and the reason for choosing it."""

    policy: Policy | Team = field(repr=False, compare=False)
    step: int
    which: Literal["last", "earlier", "controller"] = "last"
    reason: str = ""

    def __str__(self) -> str:
        name = name_of_delivered(self.which, self.step)
        return f"{name}: {self.reason}" if self.reason else name


@dataclass(frozen=True)
class Run:
    """A run: its policies, its score and its metrics."""

    folder: Path | None
    steps: int
    simulator_steps: int | None
    """Every step that the envs took: for training, evaluating, cloning and checks. Release 0.1 did not count them."""
    outcome: str
    """finished, target-reached, time-budget or stopped. A loaded run may be interrupted, failed or unfinished."""
    evaluation: Evaluation | None
    """The delivered policy's deterministic episodes. With `improve`, it is a `Comparison` with the controller."""
    delivery: Delivery
    """Which policy was delivered, and why."""
    constraints: list[ConstraintResult]
    """For each constraint, whether the delivered policy keeps it."""
    gap: Gap | None
    """Set if the score is far from the training return."""
    warnings: tuple[str, ...]
    imitation: Table | None = field(repr=False)
    """For a run that started from a clone, how well that fitted."""
    last_policy: Policy | Team = field(repr=False)
    best_policy: Policy | Team = field(repr=False)
    """The policy of the best evaluation during training, or the delivered one if there was none."""
    metrics: dict[str, np.ndarray] = field(repr=False)
    settings: Table = field(repr=False)
    seconds: dict[str, float] = field(repr=False)
    _learners: dict[str, LearnerState] | str = field(repr=False)
    """By group, or why they could not be loaded."""

    @property
    def policy(self) -> Policy | Team:
        """The delivered policy: the last, unless an earlier one is clearly better."""
        return self.delivery.policy

    @property
    def score(self) -> float | None:
        """The delivered policy's mean deterministic return on fresh episodes."""
        return self.evaluation.mean_return if self.evaluation else None

    def value(self, observation: PyTree, mask: PyTree = None, *, agent: Hashable = None) -> Any:
        """V(s): the critic's estimate of the discounted return, in the reward's own units, as a float or an array.

        It is an estimate for the last policy, whose critic it is. For a policy that depends on earlier steps, each
        observation counts as an episode's first. For a `Team`, name the `agent` or its group.
        """
        return state_value(self._learner_of(agent), observation, mask)

    def q_value(self, observation: PyTree, action: PyTree, *, agent: Hashable = None) -> Any:
        """Q(s, a), as `value`, for a run with a Q critic. One observation may come with a batch of actions."""
        return action_value(self._learner_of(agent), observation, action)

    def _learner_of(self, agent: Hashable) -> LearnerState:
        if isinstance(self._learners, str):
            raise UpswingError(f"This run's critic could not be loaded. {self._learners}")
        if self.settings.get("constraints"):
            raise UpswingError("This run's critic values the reward less its constraints' costs, and not the return.")
        if not isinstance(team := self.last_policy, Team):
            return next(iter(self._learners.values()))
        if agent is None:
            raise UpswingError(f"Each group has its own critic. Give agent=, such as '{team.members[0][0]}'.")
        return next(self._learners[group] for group, policy in team.policies.items() if policy is team[agent])

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        from upswing.analysis.formatting import render
        from upswing.analysis.run_report import learning_chart

        env, algo = (references.short_name(self.settings[name]) for name in ("env", "algo"))
        facts = {
            "score": str(self.evaluation or ""),
            "verdict": getattr(self.evaluation, "verdict", None),
            "limits": "; ".join(map(str, self.constraints)),
            "gap": self.gap and self.gap.message,
            "policy": str(self.delivery),
            "steps": f"{self.steps:,} ({self.outcome})",
            "warnings": " ".join(self.warnings),
            "folder": self.folder,
        }
        title, curve = f"{env}, {algo}, seed {self.settings['seed']}", learning_chart(self.metrics, "return")
        return render("run_cell.html", title=title, facts=facts, curve=curve).decode()
