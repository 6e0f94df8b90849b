"""What any env must give, and the `Pool` interface through which every host env is stepped."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from upswing.core.errors import EnvError, describe_exception
from upswing.core.spaces import Arrays, Layout
from upswing.core.types import Table
from upswing.envs.groups import AgentGroups
from upswing.envs.info import NUMBERS, InfoTotals, is_one_number

Flags = NDArray[np.bool_]
Seeds = Sequence[int | None]
GroupArrays = dict[str, Arrays]
"""Observations or actions by group. A group has a row for each lane: the first env's agents, then the second's."""
StepResult = tuple[Any, Any, Any, Any, Table]
"""What an env's own `step` gave: observation, reward, terminated, truncated and info."""
Reflex = Callable[[Arrays, list[float], list[dict[str, float]]], Arrays | None]
"""From the observations, rewards and `Step.info` of envs with one agent, to the next actions or to None."""
_SEQUENCES = (tuple, list)


class Fault(EnvError):
    """An env's failure, before the caller has added the env's name and the step."""

    def __init__(self, problem: str, copy: int | None = None, crashed: bool = False) -> None:
        super().__init__(problem, copy, crashed)
        self.problem, self.copy = problem, copy
        self.crashed = crashed
        """Whether the simulator raised, died or stalled, so that a new one might do better."""
        self.step: int | None = None
        """Which step of a rollout or an episode it came in, from 1."""

    def __str__(self) -> str:
        return self.problem

    @classmethod
    def of(cls, error: Exception, call: str, copy: int | None = None) -> "Fault":
        if isinstance(error, EnvError):
            return cls(f"in {call}(), {error}", copy)
        return cls(f"{call}() raised {describe_exception(error)}", copy, crashed=True)

    def at(self, env: str, when: str) -> EnvError:
        copy = "" if self.copy is None else f" (copy {self.copy})"
        return EnvError(f"{env}{copy} failed {when}: {self.problem}")


def in_episode(step: int) -> str:
    return f"at step {step} of an evaluation episode"


@contextlib.contextmanager
def locating_faults(env: str, when: str) -> Iterator[None]:
    """Turn a `Fault` in the block into an error that says which env failed, and when."""
    try:
        yield
    except Fault as fault:
        raise fault.at(env, in_episode(fault.step) if fault.step else when) from fault.__cause__


class Transition(NamedTuple):
    """One step of every lane of a group, in arrays that nothing will change."""

    observation: Arrays
    """What to act on next: after an episode's end, the next episode's first observation."""
    final_observation: Arrays
    reward: NDArray[np.float64]
    terminated: Flags
    truncated: Flags
    valid: Flags
    """False for padding, where no agent acted. Truncated padding marks an episode that was dropped unfinished."""
    signals: NDArray[np.float64] | None = None
    """In a run with constraints, each lane's values of the `info` fields that they read."""

    @property
    def starts_anew(self) -> Flags:
        """Where `observation` does not follow from the last one: after an episode's end, or after padding."""
        return self.terminated | self.truncated | ~self.valid


class Step(NamedTuple):
    """One step of every env in a pool."""

    groups: dict[str, Transition]
    done: Flags
    """For each env, whether the episode is over for all its agents."""
    info: list[dict[str, float]]
    """For each env, the numeric fields of its `info`. Only a step with `active` gives them: see `Pool.take_info`."""
    taken: int
    """How many envs took a step. A vector env steps even those that are not active."""

    @property
    def observations(self) -> GroupArrays:
        return {name: transition.observation for name, transition in self.groups.items()}

    @property
    def dropped(self) -> Flags:
        """For each env, whether its episode was dropped unfinished, because the env had to start afresh."""
        first = next(iter(self.groups.values()))
        return (first.truncated & ~first.valid).reshape(len(self.done), -1)[:, 0]

    @classmethod
    def dropping(cls, agents: AgentGroups, observations: GroupArrays, num_envs: int) -> "Step":
        """The padding for envs that dropped their episodes, and have begun new ones with `observations`."""
        groups = {}
        for name, observation in observations.items():
            no = np.zeros(len(next(iter(observation.values()))), bool)
            signals = agents.by_name[name].spec.blank_signals(len(no))
            groups[name] = Transition(observation, observation, np.zeros(len(no)), no, ~no, no, signals)
        return cls(groups, np.ones(num_envs, bool), [{}] * num_envs, 0)


class Envs(Protocol):
    """Copies of a host env that step together. What they give is checked, and a bad value raises a `Fault`."""

    num_envs: int

    def reset(self, seeds: Seeds, active: Flags | None = None) -> GroupArrays:
        """Begin an episode in each env, or in the `active` ones. A seed of None continues the env's random stream."""

    def step(self, actions: GroupArrays, active: Flags | None = None, reflex: Reflex | None = None) -> Step:
        """Step each env and reset those that end. With `active`, only those envs matter, and none needs a reset.

        A step that ends no episode and has no `signals` may be offered to `reflex`. If that answers with actions, the
        envs go straight on with them, which spares a quick simulator the time of building and reading a `Step`.
        """


class Pool(Envs, Protocol):
    """`Envs`, with all else that training needs of them."""

    def take_info(self) -> list[InfoTotals]:
        """The totals of the numeric `info` fields since the last call, over the steps without `active`.

        They come in parts that do not depend on which envs share a process, and so neither does their sum.
        """

    def save(self) -> list[str] | None:
        """Each env's state, or None if they offer no way to save it."""

    def restore(self, states: list[str]) -> None: ...

    def set_attributes(self, values: Table) -> None:
        """Set attributes of every env, and of those that take their places later."""

    def close(self) -> None: ...


def combined(parts: Sequence[Any], join: Callable[[Any], np.ndarray] = np.concatenate) -> Any:
    """One value from several of the same form. Their arrays go through `join`, and their lists and counts are added."""
    first = parts[0]
    if isinstance(first, dict):
        return {name: combined([part[name] for part in parts], join) for name in first}
    if isinstance(first, tuple):
        return getattr(first, "_make", tuple)(combined(column, join) for column in zip(*parts, strict=True))
    if isinstance(first, list | int):
        return sum(parts[1:], first)
    return None if first is None else join(parts)


def arrays_in(nested: object) -> list[np.ndarray]:
    """The arrays in nested dicts, tuples and lists, such as a `Step`. Workers need this without importing JAX."""
    if isinstance(nested, Step):
        # Its `info` may hold a timing, which never repeats.
        return arrays_in((nested.groups, nested.done))
    if isinstance(nested, dict | tuple | list):
        parts = nested.values() if isinstance(nested, dict) else nested
        return [array for part in parts for array in arrays_in(part)]
    return [] if nested is None else [np.asarray(nested)]


def unpack_reset(result: object) -> tuple[Any, Table]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError("the result must be (observation, info), as in Gymnasium, where info is a dict")
    return result


def unpack_step(result: Any) -> StepResult:
    """Check the form of a step's result. Safety-Gymnasium's has a cost after the reward, which becomes info["cost"]."""
    count = len(result) if isinstance(result, _SEQUENCES) else 1
    if count == 6 and isinstance(result[5], dict):
        return result[0], result[1], result[3], result[4], result[5] | {"cost": result[2]}
    if count != 5:
        old = " That is the old Gym API: split done into terminated and truncated." if count == 4 else ""
        raise EnvError(f"the result has {count} values, not (observation, reward, terminated, truncated, info).{old}")
    if not isinstance(result[4], dict):
        raise EnvError(f"info is a {type(result[4]).__name__}, not a dict")
    return result


class CostInInfo(gymnasium.Wrapper):
    """Goes under each `TimeLimit` that upswing applies, since that cannot take a step of six values."""

    def step(self, action: object) -> StepResult:
        result = self.env.step(action)
        return result if type(result) is tuple and len(result) == 5 else unpack_step(result)

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec


def one_number(value: object, field: str) -> float | np.number | np.bool_:
    if isinstance(value, NUMBERS):
        return value
    array = np.asarray(value)
    if not is_one_number(array):
        raise EnvError(f"'{field}' must be one number, but is {value!r:.60}")
    return array.item()


def find_fault(layout: Layout, reward: np.ndarray | None, *observations: Arrays) -> tuple[tuple[int, ...], str] | None:
    """The index and a description of the earliest value in a batch that would spoil training."""
    faults = [fault for observation in observations if (fault := layout.find_fault(observation))]
    if reward is not None and np.count_nonzero(np.isfinite(reward)) < reward.size:
        index = tuple(np.argwhere(~np.isfinite(reward))[0].tolist())
        faults.append((index, f"'reward' is {reward[index]}"))
    return min(faults, key=lambda fault: fault[0]) if faults else None
