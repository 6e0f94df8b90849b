"""What is wrong with an env, found by stepping it with random actions."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import gymnasium
import jax
import numpy as np

from upswing.core.errors import EnvError
from upswing.core.spaces import MASK_KEY, Arrays
from upswing.envs import saved_state
from upswing.envs.agents_pool import AgentsPool, local_pool
from upswing.envs.contract import Fault, check_values
from upswing.envs.description import describe
from upswing.envs.local_pool import LocalPool
from upswing.envs.open import OpenEnv
from upswing.envs.placement import UNREPEATABLE, around, open_pool
from upswing.envs.random_actions import random_step
from upswing.envs.spec import MASK_METHOD, attribute_of
from upswing.envs.stepped import SteppedJaxEnv
from upswing.envs.vector_pool import VectorPool, is_envpool
from upswing.envs.wrappers import require_raw

_REPLAYED_STEPS, _SLOW_STEP_SECONDS = 20, 1e-3
Timer = Callable[[], float]


class Finding(NamedTuple):
    level: Literal["error", "warning", "note"]
    message: str


@dataclass
class CheckReport:
    env: str
    findings: list[Finding] = field(default_factory=list)
    steps: int = 0
    episodes: int = 0
    steps_per_second: float | None = None
    compiled: bool = False
    """A JAX env is checked one step per call, so it trains far faster than `steps_per_second`."""

    @property
    def ok(self) -> bool:
        """Whether the env can be trained on. Warnings are still worth fixing."""
        return not any(finding.level == "error" for finding in self.findings)

    def add(self, level: Literal["error", "warning", "note"], message: str) -> None:
        if Finding(level, message) not in self.findings:
            self.findings.append(Finding(level, message))


class _Watched(gymnasium.Env):
    """Passes calls on to an env, and notes what a pool would quietly put right."""

    def __init__(self, env: Any, source: OpenEnv, report: CheckReport) -> None:
        self.env, self.layout, self.report = env, source.layouts.observation, report
        self.action_masks = attribute_of(env, MASK_METHOD)
        self._misses_masks = source.settings.action_masks and source.layouts.action.options and not source.layouts.mask
        self._previous: list[Any] = []
        self._outside: set[str] = set()
        self.seconds = 0.0
        """Time spent in the env's own step."""

    def reset(self, **arguments: Any) -> Any:
        return self._look(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        started = time.perf_counter()
        result = self.env.step(action)
        self.seconds += time.perf_counter() - started
        return self._look(result)

    def _look(self, result: Any) -> Any:
        if isinstance(result, tuple) and len(result) in (2, 5) and isinstance(result[-1], dict):
            self._check_observation(result[0])
            if self._misses_masks and MASK_KEY in result[-1]:
                self.report.add("error", f"step() gives info['{MASK_KEY}'], but reset() does not. Give it in both.")
            elif self._misses_masks and (MASK_METHOD in result[-1] or self.action_masks is not None):
                self.report.add("warning", f"No mask is used. Give info['{MASK_KEY}'], or a method {MASK_METHOD}().")
        return result

    def _check_observation(self, observation: Any) -> None:
        arrays = [leaf.pick(observation) for leaf in self.layout.leaves]
        for leaf, array, (before, was) in zip(self.layout.leaves, arrays, self._previous, strict=False):
            if np.shares_memory(array, before) and not np.array_equal(before, was, equal_nan=True):
                self.report.add(
                    "note",
                    f"'{leaf.name}' is one array, changed in place. upswing copies it, but other code may not: "
                    "return a copy.",
                )
        self._previous = [(array, array.copy()) for array in arrays]
        for leaf, array in zip(self.layout.leaves, arrays, strict=True):
            if not leaf.discrete and array.shape == leaf.shape and leaf.name not in self._outside:
                self._check_box(leaf.name, leaf.find(self.env.observation_space), array)

    def _check_box(self, name: str, space: Any, array: np.ndarray) -> None:
        differs = array.dtype.kind != space.dtype.kind or array.dtype.itemsize > space.dtype.itemsize
        # A JAX env's observation is seen only after it has been converted.
        if differs and not isinstance(self.env, SteppedJaxEnv):
            self.report.add("note", f"'{name}' is {array.dtype}, but its space says {space.dtype}. Convert it.")
        slack = np.where(np.isfinite(array), 1e-6 * np.abs(array.astype(float)), 0)
        if (outside := (array + slack < space.low) | (array - slack > space.high)).any():
            self._outside.add(name)
            low, high, value = space.low[outside][0], space.high[outside][0], array[outside][0]
            self.report.add(
                "warning", f"'{name}' holds {value:g}, outside its space's [{low:g}, {high:g}]. Fix one or the other."
            )


def inspect_env(source: OpenEnv, steps: int, seconds: float, replayed: int = 0) -> CheckReport:
    """Take up to `steps` random steps, for up to about `seconds`, then `replayed` of them again to test the seeding."""
    report, replay = CheckReport(source.name, compiled=source.kind == "compiled"), CheckReport(source.name)
    if saved_state.has_old_names(source.env):
        report.add("warning", saved_state.RENAME)
    try:
        pool, timer = _open_watched(source, report)
        trace, durations = _walk(pool, timer, source, report, steps, seconds)
        report.steps_per_second = pool.lanes / max(float(np.median(durations)), 1e-9)
        if replayed and not is_envpool(source.env):
            again, _ = _walk(pool, timer, source, replay, min(len(durations), replayed), np.inf)
            if not all(map(np.array_equal, jax.tree.leaves(trace), jax.tree.leaves(again))):
                report.add("warning", UNREPEATABLE)
    except Fault as fault:
        step = report.steps + replay.steps
        when = f"at step {step} of a check" if step else "at the start"
        level: Any = "warning" if fault.broke and source.restarts.allowed else "error"
        report.add(level, str(Fault(fault.problem).at(source.name, when)))
    except EnvError as error:
        report.add("error", str(error))
    return report


def check_source(source: OpenEnv, steps: int, seconds: float, num_envs: int | None = None) -> CheckReport:
    """The quick checks, and those that need many steps."""
    try:
        require_raw(source, trained_through=False)
    except EnvError as error:
        return CheckReport(source.name, [Finding("error", str(error))])
    report = inspect_env(source, steps, seconds, _REPLAYED_STEPS)
    if not report.ok:
        return report
    for sentence in describe(source):
        report.add("note", sentence)
    if not report.episodes and source.time_limit is None:
        report.add(
            "warning",
            f"No episode ended in {report.steps} steps. If none ever does, there is no return to report: "
            "return truncated=True at a time limit, or use the setting max_episode_steps.",
        )
    if source.kind in ("host", "agents"):
        _check_saving(source, report)
    if source.kind == "vector" or (source.maker and source.kind != "compiled" and num_envs != 1):
        _check_copies(source, report, num_envs or 2)
    return report


def _open_watched(source: OpenEnv, report: CheckReport) -> tuple[Any, Timer]:
    """A pool, and a timer for its env's steps."""
    if source.kind == "vector":
        return around(source, VectorPool(source.env, source.layouts)), time.perf_counter
    if source.kind == "agents":
        team = AgentsPool([source.env], source.roster, owned=False)
        return around(source, team), lambda: time.perf_counter() - team.swapping_seconds
    watched = _Watched(SteppedJaxEnv(source) if source.kind == "compiled" else source.env, source, report)
    return around(source, LocalPool([watched], source.layouts, owned=False)), lambda: watched.seconds


class _Walker:
    """Steps a pool with random legal actions, which are the same for the same `seed`."""

    def __init__(self, pool: Any, source: OpenEnv, observation: Any, seed: int = 0) -> None:
        self.pool, self.source, self.observation = pool, source, observation
        self.rng = np.random.default_rng(seed)

    def draw(self) -> Arrays:
        return random_step(self.source.form, self.observation, self.pool.lanes, self.rng)

    def see(self, step: Any) -> int:
        """Gives the number of episodes that the step ended."""
        if self.source.kind != "agents":
            check_values(self.source.layouts.observation, step.reward, step.final_observation, step.observation)
        self.observation = step.observation
        return int(step.over.sum())

    def steps(self, count: int) -> list[Any]:
        taken = []
        for _ in range(count):
            taken.append(self.pool.step(self.draw()))
            self.see(taken[-1])
        return taken


def _walk(
    pool: Any, timer: Timer, source: OpenEnv, report: CheckReport, steps: int, seconds: float
) -> tuple[list[Any], list[float]]:
    trace: list[Any] = [pool.reset(list(range(pool.lanes)))]
    if source.kind != "agents":
        check_values(source.layouts.observation, None, trace[0])
    walker, deadline = _Walker(pool, source, trace[0]), time.perf_counter() + seconds
    durations: list[float] = []
    while len(durations) < steps and (len(durations) < 2 or time.perf_counter() < deadline):
        report.steps += 1
        actions, started = walker.draw(), timer()
        step = pool.step(actions)
        durations.append(timer() - started)
        report.episodes += walker.see(step)
        if len(trace) <= _REPLAYED_STEPS:
            trace.append(step)
    return trace, durations


def _check_copies(source: OpenEnv, report: CheckReport, copies: int) -> None:
    source.step_seconds = 1 / (report.steps_per_second or np.inf)
    try:
        # In one process copies can share a variable, and in several they can race for a file.
        for in_parallel in (False, True) if source.step_seconds > _SLOW_STEP_SECONDS else (False,):
            source.has_spare_cores = in_parallel
            open_pool(source, copies, _REPLAYED_STEPS, lambda message: report.add("warning", message)).close()
    except EnvError as error:
        report.add("error", str(error))


def _check_saving(source: OpenEnv, report: CheckReport) -> None:
    if not saved_state.can_save(source.env):
        if not saved_state.has_old_names(source.env):
            report.add("note", f"With no {saved_state.METHODS}, a resumed run restarts its episodes.")
        return
    pool = local_pool([source.env], source.form, owned=False)
    try:
        (first := _Walker(pool, source, pool.reset([0]))).steps(1)
        states = pool.save() or []
        expected = _Walker(pool, source, first.observation, 1).steps(_REPLAYED_STEPS)
        pool.reset([1])
        pool.restore(states)
        replayed = _Walker(pool, source, first.observation, 1).steps(_REPLAYED_STEPS)
    except Fault as fault:
        report.add("error", str(fault.at(source.name, "while saving its state")))
        return
    if not all(map(np.array_equal, jax.tree.leaves(expected), jax.tree.leaves(replayed))):
        report.add("warning", "After upswing_set_state the env takes other steps. Save all that step() reads.")
