"""What is wrong with an env, found by stepping it with random actions."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import gymnasium
import jax
import numpy as np

from upswing.core.errors import EnvError
from upswing.core.spaces import Arrays, Layout, Leaf
from upswing.envs import saved_state
from upswing.envs.contract import Fault, Pool, check_values
from upswing.envs.local_pool import LocalPool
from upswing.envs.source import Source
from upswing.envs.stepped import SteppedJaxEnv
from upswing.envs.vector_pool import VectorPool, is_envpool

_REPLAYED_STEPS = 20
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

    def __init__(self, env: Any, layout: Layout, report: CheckReport) -> None:
        self.env, self.layout, self.report = env, layout, report
        self._previous: list[Any] = []
        self._outside: set[str] = set()
        self.seconds = 0.0
        """Time spent on looking, which is no part of the env's speed."""

    def reset(self, **arguments: Any) -> Any:
        return self._look(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        return self._look(self.env.step(action))

    def _look(self, result: Any) -> Any:
        started = time.perf_counter()
        if isinstance(result, tuple) and len(result) in (2, 5) and isinstance(result[-1], dict):
            self._check_observation(result[0])
        self.seconds += time.perf_counter() - started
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


def inspect_env(source: Source, steps: int, seconds: float) -> CheckReport:
    """Take up to `steps` random steps, for up to about `seconds`, then some of them again to test the seeding."""
    report, replay = CheckReport(source.name, compiled=source.kind == "compiled"), CheckReport(source.name)
    try:
        pool, timer = _open_watched(source, report)
        trace, durations = _walk(pool, timer, source, report, steps, seconds)
        report.steps_per_second = pool.lanes / max(float(np.median(durations)), 1e-9)
        if not is_envpool(source.env):
            again, _ = _walk(pool, timer, source, replay, min(len(durations), _REPLAYED_STEPS), np.inf)
            if not all(map(np.array_equal, jax.tree.leaves(trace), jax.tree.leaves(again))):
                report.add(
                    "warning",
                    "The same seed and actions gave different steps, so runs will not repeat. In reset, call "
                    "super().reset(seed=seed), and draw every random number from self.np_random.",
                )
    except Fault as fault:
        step = report.steps + replay.steps
        when = f"at step {step} of a check" if step else "at the start"
        report.add("error", str(Fault(fault.problem).at(source.name, when)))
    except EnvError as error:
        report.add("error", str(error))
    return report


def check_source(source: Source, steps: int, seconds: float) -> CheckReport:
    """The quick checks, and those that need many steps."""
    report = inspect_env(source, steps, seconds)
    if not report.ok:
        return report
    if not report.episodes and source.time_limit is None:
        report.add(
            "warning",
            f"No episode ended in {report.steps} steps. If none ever does, there is no return to report: "
            "return truncated=True at a time limit, or use the setting max_episode_steps.",
        )
    if source.kind == "host" and source.maker:
        try:
            LocalPool([source.maker.make()], source.layouts).close()
        except EnvError as error:
            report.add("error", str(error))
    if source.kind == "host":
        _check_saving(source, report)
    return report


def _open_watched(source: Source, report: CheckReport) -> tuple[Pool, Timer]:
    """A pool, and a timer that stands still while its env is being watched."""
    if source.kind == "vector":
        return VectorPool(source.env, source.layouts), time.perf_counter
    env = SteppedJaxEnv(source) if source.kind == "compiled" else source.env
    watched = _Watched(env, source.layouts.observation, report)
    return LocalPool([watched], source.layouts, owned=False), lambda: time.perf_counter() - watched.seconds


def _random_actions(source: Source, lanes: int) -> Callable[[], Arrays]:
    rng = np.random.default_rng(0)
    return lambda: {leaf.name: _draw(leaf, lanes, rng) for leaf in source.layouts.action.leaves}


def _draw(leaf: Leaf, lanes: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform, but near zero where there is no bound: the space's own sample can be 1e38, which no policy gives."""
    low, high = np.array(leaf.low, float), np.array(leaf.high, float)
    bounded, centre = (low > -leaf.horizon) & (high < leaf.horizon), np.clip(0, low, high)
    low = np.where(bounded, low, np.maximum(low, centre - 1))
    high = np.where(bounded, high, np.minimum(high, centre + 1))
    values = rng.uniform(low, high + leaf.whole, (lanes, leaf.size))
    return (np.floor(values) if leaf.whole else values).astype(leaf.dtype).reshape(lanes, *leaf.shape)


def _walk(
    pool: Pool, timer: Timer, source: Source, report: CheckReport, steps: int, seconds: float
) -> tuple[list[Any], list[float]]:
    draw, layout = _random_actions(source, pool.lanes), source.layouts.observation
    trace: list[Any] = [pool.reset(list(range(pool.lanes)))]
    check_values(layout, None, trace[0])
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < steps and (len(durations) < 2 or time.perf_counter() < deadline):
        report.steps += 1
        actions, started = draw(), timer()
        step = pool.step(actions)
        durations.append(timer() - started)
        check_values(layout, step.reward, step.final_observation, step.observation)
        report.episodes += int((step.terminated | step.truncated).sum())
        if len(trace) <= _REPLAYED_STEPS:
            trace.append(step)
    return trace, durations


def _check_saving(source: Source, report: CheckReport) -> None:
    if not saved_state.can_save(source.env):
        report.add("note", "With no get_state() and set_state(state), a resumed run restarts its episodes.")
        return
    pool, draw = LocalPool([source.env], source.layouts, owned=False), _random_actions(source, 1)
    actions = [draw() for _ in range(_REPLAYED_STEPS)]
    try:
        pool.reset([0])
        pool.step(actions[0])
        states = pool.save() or []
        expected = [pool.step(action) for action in actions]
        pool.reset([1])
        pool.restore(states)
        replayed = [pool.step(action) for action in actions]
    except Fault as fault:
        report.add("error", str(fault.at(source.name, "while saving its state")))
        return
    if not all(map(np.array_equal, jax.tree.leaves(expected), jax.tree.leaves(replayed))):
        report.add("warning", "After set_state(get_state()) the env takes other steps. Save all that step() reads.")
