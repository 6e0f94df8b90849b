"""Whether the copies in a pool disturb each other: a few steps of one copy alone, and the same steps in company."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from upswing.envs.contract import Fault, check_values
from upswing.envs.global_streams import GlobalStreams
from upswing.envs.open import OpenEnv
from upswing.envs.random_actions import random_step

Verdict = Literal["independent", "unrepeatable", "disturbed"]
Trace = np.ndarray
"""What some copies gave, as [step, feature]."""

_PASSES = 4
# Other copies also start new episodes, in case what they share is drawn at a reset.
_RESETS_BEFORE = (1, 2, 4)


class Disturbance(Fault):
    """A fault that came only in company."""


def compare_copies(source: OpenEnv, pool: Any, steps: int) -> Verdict:
    if source.kind == "vector":
        return _compare_in_vector(source, pool, steps)
    # Of two processes that race for a file, either may be the one that loses.
    watched = [0, pool.lanes - 1] if pool.arrangement.parallel else [0]

    def alone() -> Trace:
        return np.hstack([_trace(source, pool, steps, [lane], [lane]) for lane in watched])

    def in_company() -> Trace:
        try:
            return _trace(source, pool, steps, sorted({*watched, 1}), watched)
        except Fault as fault:
            raise Disturbance(fault.problem, fault.lane) from fault.__cause__

    if (verdict := _judge(alone, in_company)) != "disturbed":
        # An env may count its steps or episodes, and how many were taken here depends on its speed.
        pool.renew(np.isin(range(pool.lanes), [*watched, 1]))
    return verdict


def _judge(alone: Callable[[], Trace], in_company: Callable[[], Trace]) -> Verdict:
    solos, ensembles = [alone()], [in_company()]
    if np.array_equal(solos[0], ensembles[0]):
        return "independent"
    for _ in range(_PASSES - 1):
        solos.append(alone())
        ensembles.append(in_company())
    if all(np.array_equal(solos[0], trace) for trace in solos):
        return "unrepeatable" if any(np.array_equal(solos[0], trace) for trace in ensembles) else "disturbed"
    # Unseeded starts and noise hide a difference in the values, but not one in how a feature moves at most steps.
    own, shared = np.diff(solos, axis=1), np.diff(ensembles, axis=1)
    noise = np.max([np.abs(one - other) for one, other in itertools.combinations(own, 2)], axis=(0, 1), initial=0)
    rounding = 1e-5 * np.abs(solos).max(axis=(0, 1))
    moved = np.median(np.abs(shared - own[0]), axis=1).min(axis=0)
    return "disturbed" if len(own[0]) > 2 and (moved > 3 * noise + rounding).any() else "unrepeatable"


def _trace(source: OpenEnv, pool: Any, steps: int, playing: list[int], watched: list[int]) -> Trace:
    """Each lane's resets and actions are the same whoever else plays."""
    lanes, rng, rows = np.arange(pool.lanes), np.random.default_rng(0), []
    active, over = np.isin(lanes, playing), np.zeros(pool.lanes, bool)
    observation = pool.reset([0] * pool.lanes, active)
    for time in range(steps):
        if (anew := active & (over | ((lanes > 0) & (time in _RESETS_BEFORE)))).any():
            observation = _where(anew, pool.reset([None] * pool.lanes, anew), observation)
        step = pool.step(random_step(source.form, observation, pool.lanes, rng), active)
        observation, over = step.observation, step.over
        rows.append(_features(source, step, pool.lanes)[watched].ravel())
    return np.array(rows)


def _compare_in_vector(source: OpenEnv, pool: Any, steps: int) -> Verdict:
    """A vector env steps all its copies, so the first takes the same actions while the others' differ."""
    streams = GlobalStreams()

    def trace(seed: int) -> Trace:
        observation, rows = pool.reset([0] * pool.lanes), []
        generators = np.random.default_rng(0), np.random.default_rng(seed)
        for _ in range(steps):
            actions = (random_step(source.form, observation, pool.lanes, rng) for rng in generators)
            step = pool.step(_where(np.arange(pool.lanes) == 0, *actions))
            observation = step.observation
            rows.append(_features(source, step, pool.lanes)[0])
        return np.array(rows)

    def from_the_start(seed: int) -> Trace:
        streams.seed(0)
        return streams.call(trace, seed)

    verdict = _judge(lambda: from_the_start(1), lambda: from_the_start(2))
    pool.take_info()
    # Copies that draw from one global stream shift each other's numbers, which does no harm.
    return "independent" if verdict == "disturbed" and streams.used else verdict


def _features(source: OpenEnv, step: Any, lanes: int) -> np.ndarray:
    if source.kind != "agents":
        check_values(source.layouts.observation, step.reward, step.observation)
    return np.hstack([array.reshape(lanes, -1) for array in jax.tree.leaves(step)], dtype=float)


def _where(lanes: np.ndarray, chosen: Any, others: Any) -> Any:
    def choose(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(lanes[:, None], one.reshape(len(lanes), -1), other.reshape(len(lanes), -1)).reshape(one.shape)

    return jax.tree.map(choose, chosen, others)
