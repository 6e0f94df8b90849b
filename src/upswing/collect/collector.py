"""What the collectors have in common."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np


class CollectorState(NamedTuple):
    arrays: Any
    """The compiled envs' whole state, or the host envs' next views."""
    saved_envs: list[str] | None = None
    """Each host env's own state, if it offers one."""


class Collected(NamedTuple):
    state: CollectorState
    rollout: Any
    """A `Rollout` or, with several agents, one for each group."""
    info: dict[str, float]
    warnings: tuple[str, ...] = ()


class Collector(Protocol):
    def start(self, key: np.ndarray) -> CollectorState:
        """Begin an episode in every env."""

    def restore(self, state: CollectorState, columns: Iterable[str] = ()) -> bool:
        """After `start`, put the envs back as they were. False if they cannot be. `columns` are the metrics' so far."""

    def collect(
        self, policy: Any, state: CollectorState, key: np.ndarray, step: int, correlation: Any = None
    ) -> Collected:
        """One rollout. `step` is the run's step count so far, for messages. `correlation` is the noise's."""

    def close(self) -> None: ...


def at_step(step: int, time: int, lane: int, lanes: int) -> str:
    own = f" (step {step // lanes + time + 1} of that copy)" if lanes > 1 else ""
    return f"at step {step + time * lanes + lane + 1}{own}"
