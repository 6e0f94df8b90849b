"""What every algorithm is: a frozen dataclass of settings with a pure `init` and a pure `update`."""

import abc
import copy
import dataclasses
from typing import Any, NamedTuple, Self

from jaxtyping import PRNGKeyArray, ScalarLike

from upswing.core.rollout import Rollout
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import AlgorithmSettings
from upswing.settings.schedule import Schedule

Metrics = dict[str, ScalarLike]


class Replay(NamedTuple):
    kept: int
    drawn: int
    """Samples in one update."""


@dataclasses.dataclass(frozen=True)
class Algorithm(AlgorithmSettings, abc.ABC):
    """Inside `init` and `update` every float setting is a traced scalar, at its schedule's present value."""

    @property
    def critic_design(self) -> CriticDesign:
        return CriticDesign()

    @property
    def replay(self) -> Replay | None:
        """For an algorithm that learns from old samples too. Its critic's values outlast a change of reward scale."""
        return None

    def validate(self) -> None:
        """Raise a `SettingError` for settings that cannot work together. It runs before anything compiles."""

    @abc.abstractmethod
    def init(self, agent: Agent, example: Rollout) -> Any:
        """The algorithm's own state, a pytree of arrays. `example` shows the shapes of the rollouts to come."""

    @abc.abstractmethod
    def update(self, agent: Agent, state: Any, rollout: Rollout, key: PRNGKeyArray) -> tuple[Agent, Any, Metrics]:
        """Learn from one rollout, whose rewards are already scaled."""

    def coefficients(self, progress: float) -> dict[str, float]:
        """Every float setting after the fraction `progress` of the run."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        floats = {name: value for name, value in values.items() if isinstance(value, float)}
        return {name: value.at(progress) if isinstance(value, Schedule) else value for name, value in floats.items()}

    def with_values(self, values: dict[str, Any]) -> Self:
        """A copy with some settings replaced. It skips `__post_init__`, since the values may be traced."""
        changed = copy.copy(self)
        changed.__dict__.update(values)
        return changed
