"""The adapter for Gymnasium's API: `reset(seed=...)` and `step(action)`, with or without the base class."""

import functools
import math
import time
from typing import Any, TypeVar

import gymnasium
import numpy as np

from upswing.core.leaves import Leaf
from upswing.core.spaces import MASK_KEY
from upswing.core.types import Table
from upswing.envs.adapters.base import AddFinding, OpenEnv, Timer
from upswing.envs.contract import Fault, Flags, GroupArrays, Pool, Reflex, Step, StepResult, Transition, one_number
from upswing.envs.groups import ALL
from upswing.envs.host.local_pool import LocalPool
from upswing.envs.info import numeric_fields
from upswing.envs.spec import MASK_METHOD, AgentSpec, MaskSource, attribute_of, first_info

Result = TypeVar("Result")


def has_reset_and_step(env: object) -> bool:
    return callable(getattr(env, "reset", None)) and callable(getattr(env, "step", None))


@functools.cache
def _constant_flags(count: int) -> tuple[Flags, Flags]:
    """All false and all true, which cannot be written to."""
    flags = np.array([[False], [True]]).repeat(count, axis=1)
    flags.flags.writeable = False
    return flags[0], flags[1]


class GymnasiumPool(LocalPool):
    """A simulator's step empties the CPU's caches, so each call after it costs microseconds, and they are few."""

    def step(self, actions: GroupArrays, active: Flags | None = None, reflex: Reflex | None = None) -> Step:
        spec, count, indices, given, taken = self._spec, self.num_envs, self._indices(active), actions[ALL], 0
        box, signals, ends = self._box, spec.blank_signals(count), dict[int, tuple[bool, bool]]()
        while True:
            rewards, info = [0.0] * count, self._blank_info(active)
            if box:
                rows = np.zeros((count, *box.shape), box.working_dtype.type)
                final = {box.name: rows}
            else:
                final = spec.blank(count)
            chosen, taken = spec.action.rows(given), taken + len(indices)
            for index in indices:
                try:
                    seen, reward, terminated, truncated, own = self._call_step(index, chosen[index])
                    rewards[index] = float(reward if isinstance(reward, float) else one_number(reward, "reward"))
                    if terminated is not False or truncated is not False:
                        flags = bool(one_number(terminated, "terminated")), bool(one_number(truncated, "truncated"))
                        ends |= {index: flags} if any(flags) else {}
                    if box and type(seen) is np.ndarray and seen.dtype == rows.dtype and seen.shape == box.shape:
                        rows[index] = seen
                    else:
                        spec.observation.write(seen, final, index)
                        spec.write_mask(self.envs[index], seen, own, final, index, index in ends)
                    if signals is not None and spec.costs:
                        signals[index] = spec.costs.read(own)
                except Exception as error:
                    raise Fault.of(error, "step", index) from error
                if active is None:
                    self._info[index][ALL].add(own, index in ends)
                else:
                    info[index] = numeric_fields(own)
            if not (box and math.isfinite(sum(rewards) + float(np.vdot(rows, rows)))):
                self._check(ALL, final, np.array(rewards))
            answer = reflex(final, rewards, info) if reflex and not ends and signals is None else None
            if answer is None:
                break
            given = answer
        earned, (no, yes) = np.array(rewards), _constant_flags(count)
        if not ends:
            return Step({ALL: Transition(final, final, earned, no, no, yes, signals)}, no, info, taken)
        stopped, cut = np.array([ends.get(index, (False, False)) for index in range(count)]).T
        following = self._reset_ended(list(ends), {ALL: final})[ALL] if active is None else final
        transition = Transition(following, final, earned, stopped, cut, yes, signals)
        return Step({ALL: transition}, stopped | cut, info, taken)

    @functools.cached_property
    def _spec(self) -> AgentSpec:
        return self.groups.by_name[ALL].spec

    @functools.cached_property
    def _box(self) -> Leaf | None:
        """The observation's only leaf, in the usual case of one Box of floats and no mask."""
        first = self._spec.observation.leaves[0]
        return None if first.path or first.working_dtype.kind != "f" or self._spec.mask else first

    def _write_reset(self, index: int, observation: object, info: Table, into: GroupArrays) -> None:
        self._spec.observation.write(observation, into[ALL], index)
        self._spec.write_mask(self.envs[index], observation, info, into[ALL], index, ended=False)


class GymnasiumAdapter(OpenEnv):
    pool_type = GymnasiumPool

    def find_mask_source(self) -> MaskSource | None:
        return super().find_mask_source() or ("info" if MASK_KEY in first_info(self.instance) else None)

    def inspected_pool(self, add_finding: AddFinding) -> tuple[Pool, Timer]:
        return InspectedEnv(self.instance, self, add_finding, check_dtypes=True).pool_and_timer()


class InspectedEnv:
    """Passes calls on to an env, and reports the flaws that a pool would quietly put right."""

    def __init__(self, inner: gymnasium.Env, env: OpenEnv, add_finding: AddFinding, check_dtypes: bool) -> None:
        self._inner, self._env, self._add, self._check_dtypes = inner, env, add_finding, check_dtypes
        self.action_masks = attribute_of(inner, MASK_METHOD)
        self._lacks_mask = env.settings.action_masks and env.spec.action.options and not env.spec.mask
        self._previous: list[tuple[np.ndarray, np.ndarray]] = []
        self._out_of_bounds: set[str] = set()
        self._seconds = 0.0

    def pool_and_timer(self) -> tuple[Pool, Timer]:
        return GymnasiumPool([self], self._env.groups), lambda: self._seconds

    def reset(self, **arguments: Any) -> tuple[object, Table]:
        return self._inspect(self._inner.reset(**arguments))

    def step(self, action: object) -> StepResult:
        started = time.perf_counter()
        result = self._inner.step(action)
        self._seconds += time.perf_counter() - started
        return self._inspect(result)

    def _inspect(self, result: Result) -> Result:
        if isinstance(result, tuple) and len(result) in (2, 5, 6) and isinstance(result[-1], dict):
            self._check_observation(result[0])
            if self._lacks_mask and MASK_KEY in result[-1]:
                self._add("error", f"step() gives info['{MASK_KEY}'], but reset() does not. Give it in both.")
            elif self._lacks_mask and (MASK_METHOD in result[-1] or self.action_masks is not None):
                self._add("warning", f"No mask is used. Give info['{MASK_KEY}'], or a method {MASK_METHOD}().")
        return result

    def _check_observation(self, observation: object) -> None:
        leaves = self._env.spec.observation.leaves
        arrays = [leaf.pick(observation) for leaf in leaves]
        for leaf, array, (before, was) in zip(leaves, arrays, self._previous, strict=False):
            if np.shares_memory(array, before) and not np.array_equal(before, was, equal_nan=True):
                advice = "upswing copies it, but other code may not: return a copy."
                self._add("note", f"'{leaf.name}' is one array, changed in place. {advice}")
        self._previous = [(array, array.copy()) for array in arrays]
        for leaf, array in zip(leaves, arrays, strict=True):
            if not leaf.discrete and array.shape == leaf.shape and leaf.name not in self._out_of_bounds:
                self._check_box(leaf.name, leaf.find(self._inner.observation_space), array)

    def _check_box(self, name: str, space: gymnasium.spaces.Box, array: np.ndarray) -> None:
        dtype = np.dtype(space.dtype)
        if self._check_dtypes and (array.dtype.kind != dtype.kind or array.dtype.itemsize > dtype.itemsize):
            self._add("note", f"'{name}' is {array.dtype}, but its space says {dtype}. Convert it.")
        slack = np.where(np.isfinite(array), 1e-6 * np.abs(array.astype(float)), 0)
        if (outside := (array + slack < space.low) | (array - slack > space.high)).any():
            self._out_of_bounds.add(name)
            value, bounds = array[outside][0], f"[{space.low[outside][0]:g}, {space.high[outside][0]:g}]"
            self._add("warning", f"'{name}' holds {value:g}, outside its space's {bounds}. Fix one or the other.")
