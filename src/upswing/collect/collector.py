"""The interface of a collector, which runs policies in an env and gives a rollout for each group that learns."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import PyTree

from upswing.core.rollout import Rollout
from upswing.networks.policy import Policy

Policies = Mapping[str, Policy]
"""A policy for each group. An opponent that has none acts at random."""


class CollectorState(NamedTuple):
    """What a collector carries from one rollout to the next."""

    arrays: dict[str, PyTree]
    """By group: the compiled envs' whole state, or the views to act on next in host envs."""
    saved_envs: list[str] | None = None
    """Each host env's own state, if it offers one."""


class Collected(NamedTuple):
    state: CollectorState
    rollouts: dict[str, Rollout]
    info: dict[str, PyTree]
    """The mean of each numeric `info` field, by its column in the metrics. Inside a program, each step's value."""
    warnings: tuple[str, ...] = ()


class Collector(Protocol):
    def start(self, key: np.ndarray) -> CollectorState:
        """Begin an episode in every env."""

    def restore(self, state: CollectorState, columns: Iterable[str] = ()) -> bool:
        """After `start`, put the envs back as they were, or give False. `columns` are those of the metrics so far."""

    def collect(
        self, policies: Policies, state: CollectorState, key: np.ndarray, step: int, correlation: float | None = None
    ) -> Collected:
        """Collect one rollout. `step` is the run's step count, for messages, and `correlation` is the noise's."""

    def close(self) -> None: ...


def at_step(step: int, time: int, copy: int, num_envs: int) -> str:
    """For a message: which of a run's steps one copy took, at `time` in a rollout that began after `step` steps."""
    own = f" (step {step // num_envs + time + 1} of that copy)" if num_envs > 1 else ""
    return f"at step {step + time * num_envs + copy + 1}{own}"
