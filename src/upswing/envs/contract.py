"""What any env must give, and the one form that it is turned into."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from upswing.core.errors import EnvError, describe_exception
from upswing.core.spaces import Arrays, Layout
from upswing.envs.info import NUMBERS, InfoTotals, is_one_number


class Fault(EnvError):
    """A broken contract, before the caller has added which env it was and at which step."""

    def __init__(self, problem: str, lane: int | None = None, broke: bool = False) -> None:
        super().__init__(problem, lane, broke)
        self.problem, self.lane = problem, lane
        self.broke = broke
        """Whether the simulator raised, crashed or stalled, so that a new one might do better."""

    def __str__(self) -> str:
        return self.problem

    @classmethod
    def of(cls, error: Exception, call: str, lane: int | None = None) -> "Fault":
        if isinstance(error, EnvError):
            return cls(f"in {call}(), {error}", lane)
        return cls(f"{call}() raised {describe_exception(error)}", lane, broke=True)

    def at(self, env: str, when: str) -> EnvError:
        copy = "" if self.lane is None else f" (copy {self.lane})"
        return EnvError(f"{env}{copy} failed {when}: {self.problem}")


@contextlib.contextmanager
def blaming(env: str, when: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise fault.at(env, when) from fault.__cause__


class Transition(NamedTuple):
    """One step of every lane, in arrays that nothing else holds."""

    observation: Arrays
    """What to act on next: after an episode's end, the next episode's first observation."""
    final_observation: Arrays
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray

    @property
    def over(self) -> np.ndarray:
        return self.terminated | self.truncated

    @property
    def dropped(self) -> np.ndarray:
        """Where an episode was given up, because its env had to start afresh."""
        return self.truncated & ~self.valid

    @property
    def restarts(self) -> np.ndarray:
        """Where `observation` does not follow from the last: after an episode's end, or after a step sat out."""
        return self.terminated | self.truncated | ~self.valid


class Pool(Protocol):
    """Host envs that step together. A broken contract raises a `Fault`."""

    lanes: int

    def reset(self, seeds: list[Any], active: np.ndarray | None = None) -> Arrays:
        """Begin an episode in each lane, or in the `active` ones. A seed of None goes on with the lane's stream."""

    def step(self, actions: Arrays, active: np.ndarray | None = None) -> Transition:
        """Step each lane and restart those that end. With `active`, only those lanes matter, and none need restart."""

    def take_info(self) -> InfoTotals:
        """The totals since the last call."""

    def save(self) -> list[str] | None:
        """Each env's state, or None if they offer no way to save it."""

    def restore(self, states: list[str]) -> None: ...

    def close(self) -> None: ...


def unpack_reset(result: Any) -> tuple[Any, dict[Any, Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError("the result must be (observation, info), as in Gymnasium, where info is a dict")
    return result


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any, dict[Any, Any]]:
    count = len(result) if isinstance(result, tuple | list) else 1
    if count != 5:
        old = " That is the old Gym API: split done into terminated and truncated." if count == 4 else ""
        raise EnvError(f"the result has {count} values, not (observation, reward, terminated, truncated, info).{old}")
    if not isinstance(result[4], dict):
        raise EnvError(f"info is a {type(result[4]).__name__}, not a dict")
    return result


def one_number(value: Any, field: str) -> Any:
    if isinstance(value, NUMBERS):
        return value
    array = np.asarray(value)
    if not is_one_number(array):
        raise EnvError(f"'{field}' must be one number, but is {value!r:.60}")
    return array.item()


def find_fault(layout: Layout, reward: np.ndarray | None, *observations: Arrays) -> tuple[tuple[int, ...], str] | None:
    """The index and a description of the earliest value in a batch that would spoil training."""
    faults = [fault for observation in observations if (fault := layout.find_fault(observation))]
    if reward is not None and not np.isfinite(reward).all():
        index = tuple(np.argwhere(~np.isfinite(reward))[0].tolist())
        faults.append((index, f"'reward' is {reward[index]}"))
    return min(faults, key=lambda fault: fault[0], default=None)


def check_values(layout: Layout, reward: np.ndarray | None, *observations: Arrays) -> None:
    """Raise a `Fault` for a bad value in one step of every lane."""
    if fault := find_fault(layout, reward, *observations):
        raise Fault(fault[1], fault[0][0])
